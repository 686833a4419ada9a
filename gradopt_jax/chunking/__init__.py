"""Optimizers that run slice by slice, with their state in few bits."""
