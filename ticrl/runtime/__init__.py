"""Starting or joining Ray, sizing worker pools, and reporting worker errors."""
