"""Benchmarks of TiCRL against hand-written PyTorch baselines and other libraries."""
