"""A sweep spec: the search space, the search algorithm and the budget.

`run.json` records `SweepSpec.model_dump_json()`, so the field names and order are a file format.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ticrl.config_base import BaseConfig
from ticrl.errors import InputError

CLASSIFIER_GROUPS = ("classifier", "schedule", "pacing", "deliver")
"""The top-level settings that affect the classifier, but not the agent."""
ENCODER_SETTINGS = (
    "measurer.name",
    "measurer.quality",
    "measurer.backbone",
    "measurer.loss_backbone",
    "measurer.image_size",
)
"""The settings that determine the embeddings, and therefore the teacher."""


class ParameterRange(BaseConfig):
    """The values of one setting. Exactly one field is set, and a plain list means `choice`."""

    choice: list[Any] | None = Field(None, min_length=1)
    uniform: tuple[float, float] | None = None
    loguniform: tuple[float, float] | None = None
    integer: tuple[int, int] | None = None
    """Both bounds are inclusive."""

    @model_validator(mode="before")
    @classmethod
    def _convert_list_to_choice(cls, value: Any) -> Any:
        return {"choice": value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError("expected a list, or exactly one of uniform, loguniform and integer")
        if not self.choice:
            lower, upper = self.get_choices_or_bounds()
            if lower >= upper:
                raise ValueError(f"lower bound {lower} must be less than upper bound {upper}")
            if self.loguniform and lower <= 0:
                raise ValueError(f"loguniform bounds must be positive, got {lower}")
        return self

    def get_choices_or_bounds(self) -> list[Any]:
        """Return every choice, or else the lower and the upper bound."""
        return list(self.choice or self.uniform or self.loguniform or self.integer or ())

    def require_choice(self, name: str) -> None:
        """Raise `InputError` unless the values of the setting `name` are a list."""
        if not self.choice:
            raise InputError(
                f"Search space key {name!r} needs a list of values, because the data is prepared "
                "for each value before the trials start."
            )

    def get_nearest_value(self, value: Any) -> Any:
        """Return `value` if the range contains it, and else the nearest bound or first choice."""
        values = self.get_choices_or_bounds()
        if self.choice or value is None:
            return values[values.index(value) if value in values else 0]
        return min(max(value, values[0]), values[1])

    def include_value(self, value: Any) -> Self:
        """Return the smallest range of the same kind that also contains `value`."""
        ((kind, values),) = self.model_dump(exclude_none=True).items()
        if self.choice:
            return self if value in values else type(self)(choice=[value, *values])
        if value is None:
            return self
        return self.model_validate({kind: (min(value, *values), max(value, *values))})


class SweepSpec(BaseConfig):
    """The content of a sweep's YAML file."""

    space: dict[str, ParameterRange] = Field(min_length=1)
    settings: dict[str, Any] = Field(default_factory=dict)
    """Settings that all trials share."""
    search: Literal["random", "grid", "optuna"] = "random"
    trials: int | None = Field(None, ge=1)
    minutes: float | None = Field(None, gt=0)
    """The time limit. Trials that are running at the limit keep their last result."""
    asha: bool = False
    """Whether to stop unpromising trials early, by asynchronous successive halving."""
    finalists: int = Field(3, ge=1)
    """The number of top trials to reevaluate."""
    final_cycles: int = Field(12, ge=1)
    """The number of held-out seeds on which each finalist is reevaluated."""
    # The fields below are omitted from the JSON of an agent sweep, whose format predates them.
    objective: Literal["agent", "classifier"] | None = Field(
        None, exclude_if=lambda objective: objective != "classifier"
    )
    """What a trial trains. The default is `classifier` if `space` has one of its settings."""
    adapt: bool = Field(False, exclude_if=lambda adapt: not adapt)
    """Whether `space` is adapted to the command's settings: see `adapt_spec`."""

    @model_validator(mode="after")
    def _validate_budget(self) -> Self:
        if self.search != "grid":
            if not (self.trials or self.minutes):
                raise ValueError(f"{self.search} search needs a budget: trials, minutes or both")
            return self
        for name, values in self.space.items():
            if not values.choice:
                raise ValueError(f"grid search needs a list of values for {name}")
        if self.trials and self.trials != self.trial_count:
            raise ValueError(f"the grid has {self.trial_count} trials, but trials = {self.trials}")
        return self

    @property
    def trial_count(self) -> int | None:
        """None if only `minutes` limits the sweep."""
        if self.search == "grid":
            return math.prod(len(values.get_choices_or_bounds()) for values in self.space.values())
        return self.trials

    def list_combinations(self, names: Iterable[str]) -> list[dict[str, Any]]:
        """Return the Cartesian product of the choices of those `names` that are in `space`."""
        swept_names = [name for name in names if name in self.space]
        choices = [self.space[name].get_choices_or_bounds() for name in swept_names]
        return [dict(zip(swept_names, each, strict=True)) for each in itertools.product(*choices)]
