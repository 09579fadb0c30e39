"""Pixel features, embeddings, the linear probe, and the difficulty that combines them."""
