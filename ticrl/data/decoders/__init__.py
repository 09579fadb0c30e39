"""Decoders of file formats: one library for each format. `factory` selects the decoder."""
