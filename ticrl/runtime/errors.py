"""Worker errors: unwrap them from Ray's exceptions, and retry after a worker or node fails."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ray.exceptions import (
    ActorDiedError,
    ObjectLostError,
    RayActorError,
    RayTaskError,
    WorkerCrashedError,
)

from ticrl.console import log_message
from ticrl.errors import InputError

_ANSI_COLOR = re.compile(r"\x1b\[\d+m")
_CHAIN_SEPARATOR = re.compile(
    r"\n+(?=The above exception was the direct|During handling of the above)"
)
_WORKER_FAILURES: tuple[type[Exception], ...] = (RayActorError, WorkerCrashedError, ObjectLostError)
_MAX_FAILURES_WITHOUT_PROGRESS = 3


class WorkerError(RuntimeError):
    """A worker failed. The message contains the worker's traceback."""


@contextmanager
def unwrap_ray_errors() -> Iterator[None]:
    """Re-raise a worker's `InputError` as an `InputError`, and other errors as `WorkerError`."""
    try:
        yield
    except Exception as error:
        ray_error = _find_ray_error(error)
        # An InputError that the driver raised already describes its cause.
        if ray_error is None or type(error) is InputError:
            raise
        raise _convert_ray_error(ray_error) from None


def retry_on_worker_failure[Result](
    attempt: Callable[[], Result],
    get_progress: Callable[[], object],
    *extra_errors: type[Exception],
) -> Result:
    """Call `attempt`, which must resume from its own checkpoint, until it returns.

    Re-raise after three failures with no change in `get_progress()`: the work itself is then
    killing its workers, for example by running out of memory.
    """
    failure_count, last_progress = 0, get_progress()
    retryable_errors = (*_WORKER_FAILURES, *extra_errors)
    while True:
        try:
            return attempt()
        except retryable_errors as error:
            progress = get_progress()
            failure_count = failure_count + 1 if progress == last_progress else 1
            last_progress = progress
            init_failed = isinstance(error, ActorDiedError) and error.actor_init_failed
            if init_failed or failure_count >= _MAX_FAILURES_WITHOUT_PROGRESS:
                raise
            log_message("A worker failed. Resuming from the last checkpoint.")


def _find_ray_error(error: BaseException | None) -> BaseException | None:
    while error is not None and not isinstance(error, RayTaskError | RayActorError):
        error = error.__cause__
    return error


def _convert_ray_error(error: BaseException) -> Exception:
    if isinstance(error, RayTaskError) and isinstance(error.cause, InputError):
        cause = error.cause
        if isinstance(cause, RayTaskError):
            return _convert_ray_error(cause)
        return InputError(str(cause))
    # Ray keeps only the text of an error from an actor's constructor or a Ray Data function.
    tracebacks = _CHAIN_SEPARATOR.split(_ANSI_COLOR.sub("", str(error)))
    if len(tracebacks) > 1 and "UserCodeException" in tracebacks[-1]:
        tracebacks.pop()
    class_names = "|".join(map(re.escape, _iter_subclass_names(InputError)))
    if match := re.search(rf"^(?:{class_names}): (.*)", tracebacks[-1], re.DOTALL | re.MULTILINE):
        return InputError(match[1].strip())
    return WorkerError("A worker failed: " + "\n\n".join(tracebacks))


def _iter_subclass_names(error_class: type[Exception]) -> Iterator[str]:
    yield f"{error_class.__module__}.{error_class.__qualname__}"
    for subclass in error_class.__subclasses__():
        yield from _iter_subclass_names(subclass)
