"""`regkit study`: stages of runs that redo only what has changed, and their tables."""
