"""Error feedback: what a payload left out is kept, and added to the next gradient."""
