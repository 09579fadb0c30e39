"""The training loop, with its config, data, losses and optimizers. It never imports Ray."""
