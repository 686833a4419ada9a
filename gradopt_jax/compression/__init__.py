"""The plan, and encoding with error feedback: all of a sync but the sending."""
