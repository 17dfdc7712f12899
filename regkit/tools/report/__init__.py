"""`regkit report`: run folders as one HTML page. Imports no torch, and nothing from a run."""
