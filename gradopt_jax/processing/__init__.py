"""Transformations that watch or reshape gradients, and send nothing."""
