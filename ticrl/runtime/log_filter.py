"""Suppress Ray's banners, progress bars and deprecation warnings, unless `TICRL_RAY_LOGS=1`."""

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from ticrl.runtime.environment import override_environment
from ticrl.runtime.ray_compat import suppress_driver_notices

# Ray Data and Tune read these at import or at run time, which may be after the session starts.
_QUIET_ENVIRONMENT = {
    "RAY_DATA_LOG_LEVEL": "CRITICAL",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}
_BACKEND_LEVEL_VARIABLE = "RAY_BACKEND_LOG_LEVEL"


def are_ray_logs_enabled() -> bool:
    return os.environ.get("TICRL_RAY_LOGS", "0") not in ("", "0")


@contextmanager
def suppress_ray_logs() -> Iterator[None]:
    """Suppress Ray's Python logs in the block. Fatal errors are still raised as exceptions."""
    if are_ray_logs_enabled():
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(override_environment(_QUIET_ENVIRONMENT))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"(ray|gymnasium)(\.|$)")
        warnings.filterwarnings("ignore", message="(This API|`ray_remote_args`) is deprecated")
        loggers = [logging.getLogger(name) for name in ("ray", "ray.data", "ray.rllib")]
        # Some modules set their own level, so the handlers must filter too.
        filterers: list[logging.Logger | logging.Handler] = [*loggers, *loggers[0].handlers]
        for filterer in filterers:
            stack.callback(filterer.setLevel, filterer.level)
            filterer.setLevel(logging.CRITICAL)
        stack.enter_context(suppress_driver_notices())
        if ray_data := sys.modules.get("ray.data"):
            context = ray_data.DataContext.get_current()
            stack.enter_context(patch.object(context, "enable_progress_bars", False))
        yield


@contextmanager
def suppress_backend_logs() -> Iterator[None]:
    """Wrap `ray.init`. The C++ backend logs an error even for a healthy Ray Data actor pool."""
    if are_ray_logs_enabled():
        yield
        return
    # The backend logs its new level to stderr, so stderr is buffered and that line is removed.
    with (
        override_environment({_BACKEND_LEVEL_VARIABLE: "fatal"}),
        tempfile.TemporaryFile() as buffer,
    ):
        original_stderr = os.dup(2)
        os.dup2(buffer.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original_stderr, 2)
            buffer.seek(0)
            marker = _BACKEND_LEVEL_VARIABLE.encode()
            with os.fdopen(original_stderr, "wb") as stream:
                stream.writelines(line for line in buffer if marker not in line)
