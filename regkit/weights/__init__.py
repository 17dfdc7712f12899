"""Saving and loading weights and other state."""
