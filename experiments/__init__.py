"""The experiments behind docs/results.md and docs/schedule-results.md."""
