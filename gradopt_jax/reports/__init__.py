"""What people read: the cost of a compiled step."""
