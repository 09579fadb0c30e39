"""Settings small enough for whole commands to run in seconds."""

import json

from ticrl.config_base import iter_dotted_items

TINY_SETTINGS = {
    "classifier": {
        "model": "cnn-small",
        "image_size": 48,
        "epochs": 12,
        "rounds": 6,
        "batch_size": 16,
    },
    "learner": {"rounds": 6, "batch_size": 16},
    "agent": {"cycles": 4, "validation_cycles": 1, "candidates": 2, "updates_per_round": 0.5},
    "measurer": {"quality": "fast", "image_size": 64},
}


def build_flags(**overrides):
    """Return `TINY_SETTINGS` and `overrides` as command-line flags."""
    settings = dict(iter_dotted_items(TINY_SETTINGS)) | dict(iter_dotted_items(overrides))
    return [
        argument
        for name, value in settings.items()
        for argument in ("--set", f"{name}={json.dumps(value)}")
    ]
