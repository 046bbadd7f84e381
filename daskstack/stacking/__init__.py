"""The stacking method: folds, out-of-fold predictions, the combiner and the refit."""
