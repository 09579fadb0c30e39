"""Baseline scripts on standard libraries: batched, on all cores, in eager float32."""
