"""The config of a run, and its resolution from defaults, a preset and the user's settings."""

import difflib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from ticrl.agent.config import AgentConfig, ExplorationConfig, RewardConfig
from ticrl.config_base import BaseConfig, iter_dotted_items, validate_config
from ticrl.curriculum.schedules import PacingConfig, ScheduleName
from ticrl.data.label_noise import LabelNoiseKind
from ticrl.errors import InputError
from ticrl.scoring.config import ScorerConfig
from ticrl.training.config import MLP_PROXY, PROBE_MODEL, TrainingConfig

DottedSettings = dict[str, Any]
"""Setting values by dotted name, such as `noise.sigma`."""

SETTING_ALIASES = {
    "measurer": "measurer.name",
    "quality": "measurer.quality",
    "reward": "reward.schedule",
    "model": "classifier.model",
    "epochs": "classifier.epochs",
    "image_size": "classifier.image_size",
    "cycles": "agent.cycles",
    "learner": "learner.model",
}
"""Short names, which are valid in config files, with `--set` and as Python keywords."""

# The values that the paper states.
_PAPER_SETTINGS = {
    "measurer.name": "paper",
    "measurer.mix": 0.5,
    "measurer.concentration": 1.0,
    "agent.control.state": "paper",
    "agent.control.max_step": 0.01,
    "agent.patience": 5,
    "agent.selection": "paper",
    "agent.tau": 0.01,
    "agent.actor_learning_rate": 3e-4,
    "agent.critic_learning_rate": 3e-4,
    "agent.action_penalty": 0.0,
    "reward.schedule": "linear",
    "noise.theta": 0.2,
    "noise.sigma": 0.8,
    "noise.target": 0.2,
    "noise.target_clip": 0.5,
    "learner.model": "cnn",
    "learner.label_smoothing": 0.0,
    "classifier.model": "cnn",
    "classifier.label_smoothing": 0.0,
}
# The values that the paper does not specify.
_PAPER_ASSUMPTIONS = {
    "agent.control.start": 0.5,
    "agent.cycles": 10,
    "agent.gamma": 0.99,
    "agent.max_pages": 64_000,
    "learner.augmentation": 0.0,
    "classifier.augmentation": 0.0,
    "learner.optimizer": "adamw",
    "classifier.optimizer": "adamw",
    "learner.epochs": 50,
    "learner.epochs_per_round": 1,
    "classifier.epochs": 50,
    "classifier.epochs_per_round": 1,
}

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": _PAPER_SETTINGS | _PAPER_ASSUMPTIONS,
}
"""Named groups of settings. A config file, flags and keywords override them."""


class RunConfig(BaseConfig):
    """All settings of a run. The field names are the keys that users write."""

    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the split and all other random streams."""
    label_noise: float = Field(0.0, ge=0, lt=1)
    """For experiments: the fraction of training and validation labels to flip."""
    label_noise_kind: LabelNoiseKind = "uniform"
    """`uniform` flips a label to any other class, and `pair` to the next class."""
    measurer: ScorerConfig = ScorerConfig()
    """How the difficulty of a page is scored."""
    agent: AgentConfig = AgentConfig()
    """How the DDPG agent is trained."""
    learner: TrainingConfig
    """The model that the agent's episodes train: any classifier, or `head` (the default)."""
    reward: RewardConfig = RewardConfig()
    """The agent's reward."""
    noise: ExplorationConfig = ExplorationConfig()
    """The agent's exploration noise and target action noise."""
    classifier: TrainingConfig
    """The model that `fit` trains and saves."""
    deliver: Literal["student", "cascade"] = "student"
    """What `fit` saves: the classifier alone, or with the teacher for pages of low confidence. The
    default is `cascade` if no model is named and the classifier learns from the teacher."""
    schedule: ScheduleName = "agent"
    """Selects the training pages of each round."""
    pacing: PacingConfig = PacingConfig()
    """The parameters of the schedules that are not learned."""

    @model_validator(mode="after")
    def _validate_classifier_model(self) -> Self:
        if self.classifier.model == MLP_PROXY:
            raise ValueError(f"`{MLP_PROXY}` is valid for learner.model, but not classifier.model")
        if self.learner.model == PROBE_MODEL:
            raise ValueError(
                f"`{PROBE_MODEL}` is valid for classifier.model, but not learner.model"
            )
        needs_teacher = self.classifier.model == PROBE_MODEL or self.deliver == "cascade"
        if needs_teacher and self.measurer.name != "teacher":
            raise ValueError(
                f"a probe or a cascade needs the measurer `teacher`, not `{self.measurer.name}`"
            )
        return self


def resolve_config(settings: Mapping[str, Any]) -> RunConfig:
    """Build the config from dotted `settings`, then their `preset`, then the defaults.

    A pretrained model's defaults are read from its files, so call this on the driver only.
    """
    settings = dict(settings)
    preset = settings.pop("preset", "default")
    if not isinstance(preset, str) or preset not in PRESETS:
        raise InputError(f"There is no preset {preset!r}. Choose from: {', '.join(PRESETS)}.")
    settings = {"learner.model": MLP_PROXY} | PRESETS[preset] | settings
    for name, value in settings.items():
        validate_setting_name(name)
        if isinstance(value, bool):
            # No setting is a Boolean, and pydantic would accept one as the number 0 or 1.
            raise InputError(f"Invalid setting. {name} = {value}: it does not take a Boolean.")
    config = validate_config(RunConfig, {"classifier": {}} | nest_settings(settings))
    update = {"learner": config.learner.resolve(), "classifier": config.classifier.resolve()}
    has_teacher = config.measurer.name == "teacher" and config.schedule != "standard"
    if has_teacher and {"deliver", "classifier.model"}.isdisjoint(settings):
        return config.model_copy(update=update | {"deliver": "cascade"})
    return config.model_copy(update=update)


def flatten_settings(settings: Mapping[Any, Any]) -> DottedSettings:
    """Convert nested groups and aliases to dotted names. Raises `InputError` for duplicates."""
    dotted: DottedSettings = {}
    for key, value in iter_dotted_items(settings):
        if value is None and key in RunConfig.model_fields:
            # YAML parses a group whose entries are all commented out as null.
            continue
        if (name := expand_setting_name(key)) in dotted:
            raise InputError(f"The setting {name} is given twice.")
        dotted[name] = os.fspath(value) if isinstance(value, Path) else value
    return dotted


def nest_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert dotted names to nested dicts, preserving their order."""
    nested: dict[str, Any] = {}
    for name, value in settings.items():
        *group_names, field_name = name.split(".")
        group = nested
        for group_name in group_names:
            group = group.setdefault(group_name, {})
        group[field_name] = value
    return nested


def expand_setting_name(name: str) -> str:
    """Return the dotted name for `name`, which may be an alias or contain hyphens."""
    name = name.replace("-", "_")
    return SETTING_ALIASES.get(name, name)


def validate_setting_name(name: str) -> str:
    """Return the dotted `name`. If it is unknown, raise `InputError` with similar names."""
    valid_names = list(iter_setting_names(RunConfig))
    if name not in valid_names:
        # The most frequent mistake is a valid field name in the wrong group.
        field_name = name.rpartition(".")[2]
        matches = [valid for valid in valid_names if valid.rpartition(".")[2] == field_name]
        matches = matches or difflib.get_close_matches(name, [*valid_names, *SETTING_ALIASES], n=1)
        hint = f" Did you mean {' or '.join(matches)}?" if matches else ""
        raise InputError(f"There is no setting {name!r}.{hint}")
    return name


def iter_setting_names(config_class: type[BaseModel]) -> Iterator[str]:
    """Yield the dotted name of each setting in `config_class` and its nested groups."""
    for name, field in config_class.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from (f"{name}.{nested}" for nested in iter_setting_names(field.annotation))
        else:
            yield name
