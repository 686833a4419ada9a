"""A small transformer trained across real processes: `python -m gradopt_jax.demo`."""
