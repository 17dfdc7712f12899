"""Prepares run folders, and starts and watches their processes."""
