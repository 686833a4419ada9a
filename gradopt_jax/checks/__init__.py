"""Errors that name the cause and the fix, for every layer."""
