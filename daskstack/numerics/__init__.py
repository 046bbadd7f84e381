"""Losses, metrics and solvers in plain NumPy."""
