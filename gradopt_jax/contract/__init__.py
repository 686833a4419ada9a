"""What every transformation owes to Optax: one wrapper, and checks of its place in a chain."""
