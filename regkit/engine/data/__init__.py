"""Sampling positions, loading, loader workers and streams."""
