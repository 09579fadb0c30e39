"""The base class of all configs, and their validation."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from ticrl.errors import InputError

# Larger counts overflow in later arithmetic. A learning rate only has to fit in float32, because
# training reports its divergence.
_MAX_MAGNITUDE, _MAX_LEARNING_RATE = 2**32, 1e30
_MAX_REPORTED_ERRORS = 5
_VALUE_FORMATTER = reprlib.Repr(maxlevel=2, maxstring=200, maxother=200)


class BaseConfig(BaseModel):
    """An immutable config that rejects unknown keys. Its field names are the user-facing keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*")
    @classmethod
    def _validate_magnitude(cls, value: Any, info: ValidationInfo) -> Any:
        is_learning_rate = str(info.field_name).endswith("learning_rate")
        limit = _MAX_LEARNING_RATE if is_learning_rate else _MAX_MAGNITUDE
        for number in value if isinstance(value, tuple) else (value,):
            if isinstance(number, int | float) and abs(number) > limit:
                raise ValueError(f"the magnitude must be at most {limit:,}")
        return value


def iter_dotted_items(nested: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten `nested`: `{"a": {"b": 1}}` yields `("a.b", 1)`."""
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from iter_dotted_items(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def validate_config[Config: BaseConfig](
    config_class: type[Config], values: Mapping[str, Any], *key_prefix: str
) -> Config:
    """Build a config from `values`, or raise an `InputError` that names the invalid keys."""
    try:
        return config_class.model_validate(values)
    except ValidationError as error:
        messages = []
        for detail in error.errors()[:_MAX_REPORTED_ERRORS]:
            key, value = ".".join(map(str, (*key_prefix, *detail["loc"]))), detail["input"]
            assignment = f"{key} = {_VALUE_FORMATTER.repr(value)}"
            subject = key if isinstance(value, Mapping) else assignment
            reason = detail["msg"].removeprefix("Value error, ").removesuffix(".")
            messages.append(f"{subject}: {reason}" if subject else reason)
        raise InputError(f"Invalid setting. {'; '.join(messages)}.") from None
