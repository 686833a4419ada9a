"""Rare synchronisation: replicas train apart, and agree only now and then."""
