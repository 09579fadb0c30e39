import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.clusters import run_python
from ticrl.runtime.signals import defer_signals, exit_on_sigterm

# Sends itself a signal directly after Ray starts the thread whose name begins with `sys.argv[1]`.
INTERRUPTED_DRIVER = """
import os, signal, sys, threading, time, psutil, ray
from ticrl.runtime.actor_map import map_on_actors
from ticrl.runtime.resources import WorkerPoolSpec
from ticrl.runtime.session import ray_session

signal.signal(signal.SIGINT, signal.default_int_handler)
start_thread = threading.Thread.start

def start_and_interrupt(thread):
    start_thread(thread)
    if thread.name.startswith(sys.argv[1]):
        os.kill(os.getpid(), getattr(signal, sys.argv[2]))

threading.Thread.start = start_and_interrupt
try:
    with ray_session():
        list(map_on_actors(time.sleep, [600] * 4, WorkerPoolSpec(1, 1, 0)))
except (KeyboardInterrupt, SystemExit) as error:
    # A thread that outlived the session would crash the process meanwhile.
    time.sleep(2)
    threads = [each.name for each in threading.enumerate() if each.name.startswith(sys.argv[1])]
    print(repr(error), ray.is_initialized(), threads, psutil.Process().children())
"""


@pytest.fixture(autouse=True)
def default_sigterm_handler():
    original_handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGTERM, original_handler)


@pytest.mark.slow
@pytest.mark.parametrize("thread_name", ["ray_listen_error_messages", "StreamingExecutor"])
@pytest.mark.parametrize(
    ("signal_name", "expected"), [("SIGINT", "KeyboardInterrupt()"), ("SIGTERM", "SystemExit(143)")]
)
def test_signal_during_startup_stops_ray_cleanly(thread_name, signal_name, expected):
    run = run_python("-c", INTERRUPTED_DRIVER, thread_name, signal_name)
    assert (run.returncode, run.stdout, run.stderr) == (0, f"{expected} False [] []\n", "")


def test_deferred_signal_is_delivered_after_block():
    is_complete = False
    with pytest.raises(SystemExit, match="143"), exit_on_sigterm(), defer_signals():
        signal.raise_signal(signal.SIGTERM)
        is_complete = True
    assert is_complete
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_own_sigterm_handler_is_kept():
    received = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    with exit_on_sigterm():
        signal.raise_signal(signal.SIGTERM)
    assert received == [signal.SIGTERM]


def test_handlers_are_unchanged_outside_main_thread():
    def get_sigterm_handler():
        with exit_on_sigterm(), defer_signals():
            return signal.getsignal(signal.SIGTERM)

    with ThreadPoolExecutor() as executor:
        assert executor.submit(get_sigterm_handler).result() == signal.getsignal(signal.SIGTERM)
