"""The fitted stack, and the results of its fit."""
