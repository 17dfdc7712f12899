"""`regkit selftest`: tests regkit's guarantees on this machine's devices."""
