"""Hyperparameter sweeps, their result tables, and expected results of the papers' ablations."""
