"""Hyperparameter search with Ray Tune, for any `Objective`."""
