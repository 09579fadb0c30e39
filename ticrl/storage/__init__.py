"""Atomic, versioned files on a local disk or at a URI."""
