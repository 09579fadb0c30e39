"""Schedules that select the training samples of each round. This package needs no torch."""
