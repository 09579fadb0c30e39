"""Serving a frozen policy from a Ray actor: `ticrl serve` and `Scheduler.connect`."""
