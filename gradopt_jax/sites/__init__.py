"""`Site`: JAX jobs that train one model together, and meet only in a store."""
