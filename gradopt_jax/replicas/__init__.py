"""The transformations that work across replicas on every step, and resizing their state."""
