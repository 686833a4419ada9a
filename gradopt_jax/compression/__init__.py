"""Compression with error feedback on one device."""
