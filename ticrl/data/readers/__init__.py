"""Readers of dataset layouts. A reader lists files and labels without decoding any page."""
