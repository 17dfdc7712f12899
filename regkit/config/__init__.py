"""Composes, checks and builds configs. No torch."""
