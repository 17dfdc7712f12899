"""Ranks, devices, collectives, seeding, signals and logging."""
