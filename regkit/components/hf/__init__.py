"""Parts that build on transformers and datasets, from the `hf` extra."""
