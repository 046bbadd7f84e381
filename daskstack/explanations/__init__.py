"""Additive feature contributions to a stack's output. `stack_explainer` assembles the methods."""
