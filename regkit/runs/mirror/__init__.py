"""A copy of a run on an object store, or on any other file system that fsspec has."""
