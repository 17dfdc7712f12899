"""The launchers, and the worker that they start for each rank."""
