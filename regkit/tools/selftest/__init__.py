"""`regkit selftest`: tests regkit's promises on the devices at hand."""
