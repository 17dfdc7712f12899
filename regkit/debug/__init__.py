"""Tools for looking into a run."""
