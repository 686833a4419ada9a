"""Reductions across replicas."""
