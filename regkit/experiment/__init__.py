"""Builds the parts from a config, and calls the job."""
