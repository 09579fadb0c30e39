"""Third-party libraries, configured for the same workloads as TiCRL."""
