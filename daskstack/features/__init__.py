"""Feature transforms that the built-in models compute from the input columns."""
