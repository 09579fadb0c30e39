"""Adapters for the training loops of other libraries. Each one requires an optional extra."""
