"""Load-test `ticrl deploy` on loopback: compare it with `predict`, and kill a replica.

Usage: python -m benchmarks.deployment_load RUN DIRECTORY [--requests 256] [-- DEPLOY_FLAGS]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path

import pandas as pd
import psutil

import ticrl
from ticrl.models.device import configure_malloc
from ticrl.serving.deployment_config import TOKEN_VARIABLE

_TIMEOUT_SECONDS = 300
# Kernels round differently for other batch sizes.
_CONFIDENCE_TOLERANCE = 1e-3

type Rows = list[dict]


def predict_in_process(predictor: "ticrl.Predictor", paths: Sequence[Path]) -> pd.DataFrame:
    """Run the loop of `ticrl predict`. The column `path` has each file's index in `paths`."""
    from ticrl.workflows.predict import predict_local

    files = [(str(index), str(path)) for index, path in enumerate(paths)]
    return pd.concat(batch.predictions for batch in predict_local(predictor, files))


@contextmanager
def start_server(run: str, flags: Sequence[str]) -> Iterator[tuple[psutil.Process, int]]:
    """Run `ticrl deploy` on a free loopback port for the block. Yield its process and the port."""
    command = [sys.executable, "-m", "ticrl", "deploy", run, "--host", "127.0.0.1", "--port", "0"]
    environment = os.environ | {TOKEN_VARIABLE: ""}
    with subprocess.Popen(
        [*command, *flags], stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if match := re.search(r"Serving at http://127\.0\.0\.1:(\d+)", line):
                    break
            else:
                sys.exit("`ticrl deploy` did not start.")
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr]).start()
            yield psutil.Process(process.pid), int(match[1])
        finally:
            process.terminate()
            process.wait(_TIMEOUT_SECONDS)


def post_files(
    port: int,
    paths: Sequence[Path],
    concurrency: int,
    on_response: Callable[[int], object] = lambda index: None,
) -> list[Rows | None]:
    """Send one request per path, without retries. The result of a failed request is None."""
    local, connections = threading.local(), []

    def open_connection() -> None:
        local.connection = HTTPConnection("127.0.0.1", port, _TIMEOUT_SECONDS)
        connections.append(local.connection)

    def post_file(index: int) -> Rows | None:
        try:
            local.connection.request("POST", "/predict", paths[index].read_bytes())
            rows = json.load(local.connection.getresponse()).get("predictions")
        except (OSError, ValueError):
            local.connection.close()
            rows = None
        on_response(index)
        return rows

    with ThreadPoolExecutor(concurrency, initializer=open_connection) as executor:
        results = list(executor.map(post_file, range(len(paths))))
    for connection in connections:
        connection.close()
    return results


def is_equal_answer(actual: Rows, expected: Rows) -> bool:
    return len(actual) == len(expected) and all(
        all(row[key] == other[key] for key in ("page", "label", "status", "top_label"))
        and abs(row["confidence"] - other["confidence"]) <= _CONFIDENCE_TOLERANCE
        for row, other in zip(actual, expected, strict=True)
    )


def measure[Result](
    function: Callable[[], Result], processes: Sequence[psutil.Process]
) -> tuple[Result, float, float]:
    """Return `function()`, its wall time, and the CPU time that `processes` used meanwhile."""

    def read_cpu_seconds() -> dict[int, float]:
        seconds = {}
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                seconds[process.pid] = sum(process.cpu_times()[:2])
        return seconds

    start_cpu, start_time = read_cpu_seconds(), time.perf_counter()
    result = function()
    wall_seconds = time.perf_counter() - start_time
    cpu_seconds = sum(seconds - start_cpu[pid] for pid, seconds in read_cpu_seconds().items())
    return result, wall_seconds, cpu_seconds


def kill_replica(server: psutil.Process) -> None:
    """Send SIGKILL to one replica among the descendants of `server`."""
    for process in server.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if " ".join(process.cmdline()).startswith("ray::ServeReplica"):
                return process.kill()
    raise RuntimeError(f"Process {server.pid} has no replica.")


def main() -> None:
    """Print one row per phase. Exit with status 1 if an answer was wrong or lost."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("directory", type=Path, help="readable scans, in any subdirectories")
    parser.add_argument("--requests", type=int, default=256, help="per phase")
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("deploy_flags", nargs="*", help="such as: -- --replicas 2")
    arguments = parser.parse_args()
    files = sorted(path for path in arguments.directory.rglob("*") if path.is_file())
    paths, concurrency = list(islice(cycle(files), arguments.requests)), arguments.concurrency

    phases = {}
    with start_server(arguments.run, arguments.deploy_flags) as (server, port):
        post_files(port, paths[:4], concurrency)
        processes = [server, *server.children(recursive=True)]
        phases["`deploy`"] = measure(lambda: post_files(port, paths, concurrency), processes)

        def kill_after_first_quarter(index: int) -> None:
            if index == len(paths) // 4:
                kill_replica(server)

        results, wall_seconds, _ = measure(
            lambda: post_files(port, paths, concurrency, kill_after_first_quarter), []
        )
        phases["`deploy`, a replica killed"] = results, wall_seconds, None

    configure_malloc()
    predictor = ticrl.Predictor.load(arguments.run)
    predict_in_process(predictor, paths[:4])
    table, *seconds = measure(lambda: predict_in_process(predictor, paths), [psutil.Process()])
    expected = [
        json.loads(rows.to_json(orient="records")) for _, rows in table.groupby("path", sort=False)
    ]
    phases = {"`predict`": (expected, *seconds)} | phases

    page_count, failure_count = sum(map(len, expected)), 0
    print(f"{page_count} pages, {os.cpu_count()} CPUs, load average {os.getloadavg()[0]:.1f}\n")
    print("| Phase | Pages/s | CPU ms per page | Wrong | Lost |\n|---|---|---|---|---|")
    for name, (results, wall_seconds, cpu_seconds) in phases.items():
        lost_count = results.count(None)
        wrong_count = sum(
            actual is not None and not is_equal_answer(actual, rows)
            for actual, rows in zip(results, expected, strict=True)
        )
        failure_count += wrong_count + lost_count
        rate = page_count / wall_seconds
        cpu_cell = f"{1000 * cpu_seconds / page_count:.1f}" if cpu_seconds else ""
        print(f"| {name} | {rate:.1f} | {cpu_cell} | {wrong_count} | {lost_count} |")
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()
