"""Base models: training on a stream of blocks, and prediction."""
