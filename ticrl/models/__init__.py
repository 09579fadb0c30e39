"""The model factory, the encoders, pretrained weights, and device selection."""
