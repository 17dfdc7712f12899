"""Things done to an experiment or a run."""
