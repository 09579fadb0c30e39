"""Environment variables: temporary overrides, and those that identify the enclosing Ray job."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"


@contextmanager
def override_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set `values` for the block. Unlike `mock.patch.dict`, restore only those variables."""
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def get_job_address() -> str | None:
    """Return `RAY_ADDRESS` inside a Ray job. Outside one it may be stale, so return None."""
    return os.environ.get("RAY_ADDRESS") if JOB_CONFIG_VARIABLE in os.environ else None
