"""Conformal prediction intervals, from a sample of the stack's out-of-fold residuals."""
