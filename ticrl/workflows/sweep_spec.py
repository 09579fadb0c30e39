"""Read a sweep's spec, and validate its search space against the command's settings."""

import os
from pathlib import Path
from typing import Any

from ticrl.config_base import iter_dotted_items, validate_config
from ticrl.errors import InputError
from ticrl.storage.serialization import read_yaml
from ticrl.training.config import PROBE_MODEL, TrainingConfig
from ticrl.tuning.agent_objective import validate_agent_parameter
from ticrl.tuning.classifier_objective import validate_classifier_parameter
from ticrl.tuning.objective import TrialConfig
from ticrl.tuning.search_space import CLASSIFIER_GROUPS, ParameterRange, SweepSpec
from ticrl.workflows.config import flatten_settings, resolve_config, validate_setting_name
from ticrl.workflows.context import RunContext
from ticrl.workflows.run_directory import Location

_LEARNING_RATE = "classifier.learning_rate"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel contains the specs inside the package, and a source checkout next to it.
_SPEC_DIRECTORIES = (_PACKAGE_DIRECTORY / "tune_jobs", _PACKAGE_DIRECTORY.parent / "tune_jobs")


def read_sweep_spec(location: Location, minutes: float | None = None) -> SweepSpec:
    """Read a YAML file or a shipped spec, and convert its setting names to dotted names.

    `minutes` replaces the spec's time limit. In the result, `objective` is set.
    """
    name = os.fspath(location)
    shipped = {path.stem: path for root in _SPEC_DIRECTORIES for path in root.glob("*.yaml")}
    stem = name.removeprefix("tune_jobs/").removesuffix(".yaml")
    content = read_yaml(shipped[stem] if stem in shipped and not Path(name).is_file() else name)
    if isinstance(content.get("space"), dict):
        content["space"] = flatten_settings(_parse_ranges(content["space"]))
    if minutes is not None:
        content["minutes"] = minutes
    spec = validate_config(
        SweepSpec, {key: value for key, value in content.items() if value is not None}
    )
    groups = {validate_setting_name(key).partition(".")[0] for key in spec.space}
    objective = spec.objective or ("classifier" if groups & set(CLASSIFIER_GROUPS) else "agent")
    if objective == "agent" and spec.adapt:
        raise InputError("`adapt` applies only to a classifier sweep.")
    validate = validate_agent_parameter if objective == "agent" else validate_classifier_parameter
    for setting_name, values in spec.space.items():
        validate(setting_name, values)
    settings = flatten_settings(spec.settings)
    return spec.model_copy(update={"settings": settings, "objective": objective})


def adapt_spec(spec: SweepSpec, context: RunContext) -> SweepSpec:
    """Return `spec` with a space around the config that `fit` would use with `context`.

    A provided setting is fixed, and every range is extended to include its default. A provided
    model also fixes the image size and the optimizer, and scales the learning rates by its default.
    """
    defaults = dict(iter_dotted_items(context.config.model_dump(mode="json")))
    fixed_names = context.get_explicit_settings("").keys()
    space = {
        name: values
        for name, values in spec.space.items()
        # A logarithmic range cannot include 0, with which a model disables a setting.
        if name not in fixed_names and (defaults[name] or not values.loguniform)
    }
    if context.config.classifier.model == PROBE_MODEL or not space:
        raise InputError("The provided settings leave nothing to search. Use `ticrl fit`.")
    if "classifier.model" in fixed_names:
        space.pop("classifier.image_size", None)
        space.pop("classifier.optimizer", None)
        if _LEARNING_RATE in space and (bounds := space[_LEARNING_RATE].loguniform):
            factor = defaults[_LEARNING_RATE] / TrainingConfig().learning_rate
            space[_LEARNING_RATE] = ParameterRange(
                loguniform=(factor * bounds[0], factor * bounds[1])
            )
    space = {name: values.include_value(defaults[name]) for name, values in space.items()}
    # Without this, naming a model in `space` would replace the cascade by its student.
    settings = spec.settings | {"deliver": context.config.deliver}
    return spec.model_copy(update={"space": space, "settings": settings})


def get_first_config(spec: SweepSpec, context: RunContext) -> TrialConfig:
    """Return the point of the space that is nearest to the defaults of its model."""

    def find_nearest_values(overrides: TrialConfig) -> TrialConfig:
        config = resolve_config({**context.settings, **overrides})
        defaults = dict(iter_dotted_items(config.model_dump(mode="json")))
        return {name: each.get_nearest_value(defaults[name]) for name, each in spec.space.items()}

    first_config = find_nearest_values({})
    if model := first_config.get("classifier.model"):
        return find_nearest_values({"classifier.model": model})
    return first_config


def validate_search_space(spec: SweepSpec, context: RunContext) -> None:
    """Raise `InputError` for invalid values, and for keys that have no effect."""
    for name, values in spec.space.items():
        for value in values.get_choices_or_bounds():
            config = resolve_config({**context.settings, name: value})
            resolved_value = dict(iter_dotted_items(config.model_dump()))[name]
            if isinstance(resolved_value, int) and not (values.choice or values.integer):
                raise InputError(
                    f"Search space key {name!r} takes integers. Use a list or `integer`."
                )
    swept_rewards = spec.space.get("reward.schedule")
    rewards = swept_rewards.choice if swept_rewards else [context.config.reward.schedule]
    if "reward.weight" in spec.space and "constant" not in (rewards or ()):
        raise InputError("reward.weight has an effect only when reward.schedule is constant.")
    sampling_keys = {"measurer.draw", "measurer.concentration"} & spec.space.keys()
    if sampling_keys and (context.config.measurer.weights or "measurer.weights" in spec.space):
        raise InputError(f"{min(sampling_keys)} has no effect while measurer.weights is set.")


def _parse_ranges(space: dict[str, Any]) -> dict[str, Any]:
    """Convert the mappings that are ranges to `ParameterRange`. The others are setting groups."""
    parsed = dict(space)
    for name, value in space.items():
        if isinstance(value, dict):
            is_group = ParameterRange.model_fields.keys().isdisjoint(value)
            parsed[name] = (
                _parse_ranges(value) if is_group else validate_config(ParameterRange, value, name)
            )
    return parsed
