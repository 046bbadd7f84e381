"""The strategy "data-parallel": LightGBM's distributed learner, with one rank per worker."""
