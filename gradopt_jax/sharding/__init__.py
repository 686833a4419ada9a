"""`sharded`: each replica keeps and updates one share of an optimizer's state."""
