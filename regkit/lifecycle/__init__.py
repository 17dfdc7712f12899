"""Prepares a new, repeated or resumed run folder, and hands it to a launcher."""
