"""The public functions, such as `fit` and `predict`, and the run directories that they write."""
