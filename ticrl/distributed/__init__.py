"""Ray Data batch jobs, and data-parallel training on Ray Train."""
