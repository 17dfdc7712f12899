"""`regkit check --build`: builds an experiment and takes one step of it on fake tensors."""
