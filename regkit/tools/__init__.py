"""Tools that check, replay and report on experiments and runs."""
