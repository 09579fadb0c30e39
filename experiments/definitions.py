"""The variants that each experiment compares."""

from dataclasses import dataclass, field
from typing import Any

from ticrl.curriculum.schedules import SCHEDULE_NAMES
from ticrl.scoring.config import FEATURE_NAMES

CLEAN, NOISY = 0.0, 0.3
_STANDARD_AND_AGENT = ("standard", "agent")


@dataclass(frozen=True)
class Variant:
    """One `ticrl compare` call for each value of `label_noises`."""

    name: str
    schedules: tuple[str, ...] = ("agent",)
    settings: dict[str, Any] = field(default_factory=dict)
    """Keywords of `ticrl.compare`. The default `model` is `cnn-small`."""
    label_noises: tuple[float, ...] = (CLEAN, NOISY)
    seed_count: int = 5
    dataset: str = "final"
    """The flag that gives the dataset: `final`, `tuning` or `transfer`."""
    agent_settings: dict[str, Any] | None = None
    """If set, a policy trained on the tuning dataset with these replaces the default policy."""


def _create_noisy_variant(
    name: str, settings: dict[str, Any] | None = None, **fields: Any
) -> Variant:
    """Return a variant with 4 epochs and noisy labels, where sample selection matters most."""
    return Variant(name, settings={"epochs": 4} | (settings or {}), label_noises=(NOISY,), **fields)


_EQUAL_FEATURE_WEIGHTS = {"measurer.mix": 0.5, "measurer.weights": [1] * len(FEATURE_NAMES)}
_AGENT_SETTINGS = {"agent.label_noises": [CLEAN, NOISY], "agent.validation_cycles": 2}

EXPERIMENTS: dict[str, list[Variant]] = {
    "schedules": [Variant("16 epochs", SCHEDULE_NAMES)],
    "budgets": [
        Variant("8 epochs", _STANDARD_AND_AGENT, {"epochs": 8}, (CLEAN,)),
        _create_noisy_variant("4 epochs", schedules=_STANDARD_AND_AGENT),
    ],
    "transfer": [Variant("cnn-small", _STANDARD_AND_AGENT, dataset="transfer")],
    "models": [
        Variant(
            "cnn",
            _STANDARD_AND_AGENT,
            {"model": "cnn", "image_size": 96, "epochs": 6},
            seed_count=3,
        ),
        Variant(
            "ResNet-18",
            _STANDARD_AND_AGENT,
            {"model": "timm/resnet18.tv_in1k", "image_size": 96, "epochs": 4},
            seed_count=3,
        ),
    ],
    "features": [
        _create_noisy_variant("all five", _EQUAL_FEATURE_WEIGHTS),
        *(
            _create_noisy_variant(
                f"without {name}", _EQUAL_FEATURE_WEIGHTS | {"measurer.without": name}
            )
            for name in FEATURE_NAMES
        ),
    ],
    "agents": [
        _create_noisy_variant("best agent", agent_settings=_AGENT_SETTINGS),
        _create_noisy_variant(
            "final agent", agent_settings=_AGENT_SETTINGS | {"agent.selection": "last"}
        ),
        _create_noisy_variant(
            "two actions", agent_settings=_AGENT_SETTINGS | {"agent.control.actions": 2}
        ),
    ],
    "measurer": [_create_noisy_variant("paper's score", {"measurer": "paper"})],
}
