"""The run folder and its readers. No torch."""
