"""Counters, the totals that states keep, and the records that users read."""
