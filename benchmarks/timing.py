"""Measure the wall time of a function, or the wall time and peak memory of a process tree."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_MEMORY_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class ProcessResult:
    """The measurements and the standard output of a finished process."""

    seconds: float
    peak_megabytes: float
    """The peak private memory of the process tree, without mapped files and shared memory."""
    stdout: str

    @property
    def metrics(self) -> dict[str, float]:
        """The JSON object on the last line of `stdout`."""
        return json.loads(self.stdout.splitlines()[-1])


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of `function()`, which must wait for any GPU work that it starts."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def run_python(
    *arguments: object, cache: Path | None = None, executable: object = sys.executable
) -> ProcessResult:
    """Run `executable` offline with TICRL_CACHE=`cache`. Raise `RuntimeError` if it fails."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    environment |= {"TICRL_CACHE": str(cache)} if cache else {}
    command, memory_samples = list(map(str, (executable, *arguments))), [0]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdout=stdout, stderr=stderr)
        threading.Thread(target=_sample_memory, args=(process, memory_samples), daemon=True).start()
        exit_code, seconds = process.wait(), time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if exit_code:
            raise RuntimeError(f"{command} exited with code {exit_code}:\n{stderr.read()}")
        return ProcessResult(seconds, max(memory_samples) / 2**20, stdout.read())


def _sample_memory(process: subprocess.Popen[bytes], samples: list[int]) -> None:
    while process.returncode is None:
        with suppress(psutil.Error):
            root = psutil.Process(process.pid)
            usages = [member.memory_info() for member in (root, *root.children(recursive=True))]
            samples.append(sum(usage.rss - getattr(usage, "shared", 0) for usage in usages))
        time.sleep(_MEMORY_POLL_SECONDS)
