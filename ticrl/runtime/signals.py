"""SIGINT and SIGTERM handling for a Ray session. Outside the main thread, these are no-ops."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Raise `SystemExit` on SIGTERM, which runs `finally` blocks. Keep a program's own handler."""
    with ExitStack() as stack:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.enter_context(
                _override_handler(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            )
        yield


@contextmanager
def defer_signals() -> Iterator[None]:
    """Deliver SIGINT and SIGTERM after the block. A signal mask would cover only one thread."""
    received: list[int] = []
    try:
        with ExitStack() as stack:
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                stack.enter_context(
                    _override_handler(signal_number, lambda number, _: received.append(number))
                )
            yield
    finally:
        for number in dict.fromkeys(received):
            signal.raise_signal(number)


@contextmanager
def _override_handler(
    signal_number: int, handler: Callable[[int, FrameType | None], object]
) -> Iterator[None]:
    # None is a handler that was installed from C, which Python cannot restore.
    if not _is_main_thread() or signal.getsignal(signal_number) is None:
        yield
        return
    previous_handler = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        if _is_main_thread():
            signal.signal(signal_number, previous_handler)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
