"""The loop, loading, evaluation and checkpoints."""
