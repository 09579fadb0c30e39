"""Time `Scheduler.step` for 100 interleaved runs of a served policy, with and without a restart.

Usage: python -m benchmarks.serving_latency
"""

import os
import signal
import threading
import time

import numpy as np
import ray

from tests.policies import create_random_policy, draw_random_metrics
from ticrl.curriculum.scheduler import Scheduler
from ticrl.runtime.session import ray_session
from ticrl.serving.server import get_server_status, start_server

_RUN_COUNT, _ROUND_COUNT = 100, 100


def time_steps(scheduler_pairs: list[tuple[Scheduler, Scheduler]]) -> tuple[np.ndarray, int]:
    """Step each (served, local) pair. Return the latencies in ms, and the number of mismatches."""
    rng, latencies, mismatch_count = np.random.default_rng(0), [], 0
    for served, local in scheduler_pairs * _ROUND_COUNT:
        metrics = draw_random_metrics(rng)
        start_time = time.perf_counter()
        threshold = served.step(**metrics)
        latencies.append(1000 * (time.perf_counter() - start_time))
        mismatch_count += threshold != local.step(**metrics)
    return np.array(latencies), mismatch_count


def print_summary(title: str, latencies: np.ndarray, mismatch_count: int) -> None:
    """Print the percentiles of `latencies`, which are in milliseconds."""
    median, p99 = np.percentile(latencies, [50, 99])
    print(
        f"{title}: {len(latencies)} calls, median {median:.2f} ms, 99th percentile {p99:.2f} ms, "
        f"maximum {latencies.max():.0f} ms, {(latencies < 5).mean():.2%} under 5 ms, "
        f"{mismatch_count} mismatches"
    )


def main() -> None:
    """Measure in the steady state, and then while the actor is killed and restarts."""
    print(f"{os.cpu_count()} CPUs, load average {os.getloadavg()[0]:.1f} at the start")
    policy = create_random_policy(0)
    with ray_session():
        pid = start_server(policy, "scheduler").pid
        address = ray.get_runtime_context().gcs_address
        pairs = [(Scheduler.connect(address), Scheduler(policy)) for _ in range(_RUN_COUNT)]
        print_summary("steady", *time_steps(pairs))
        threading.Timer(1, os.kill, (pid, signal.SIGKILL)).start()
        print_summary("killed", *time_steps(pairs))
        assert get_server_status("scheduler").pid != pid


if __name__ == "__main__":
    main()
