"""Array to payload and back. Nothing here knows where it runs."""
