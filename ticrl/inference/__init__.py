"""Prediction on files, and model export."""
