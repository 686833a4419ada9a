"""The two gradient functions: the rewrite of the backward pass, and FSDP."""
