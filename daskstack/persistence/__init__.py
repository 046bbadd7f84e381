"""Saved models, checkpoints and batch scoring output, on any fsspec file system."""
