"""Replica axes, and the layout of what each replica keeps for itself."""
