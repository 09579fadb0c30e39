"""Cluster operations: job submission (`ticrl submit`) and diagnostics (`ticrl doctor`)."""
