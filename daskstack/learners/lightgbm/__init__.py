"""LightGBM: training from a stream of blocks on shared bins, and models stored as text."""
