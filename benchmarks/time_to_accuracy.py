"""The time from image files to the baseline's final accuracy, including all scoring.

Each method runs with increasing budgets. Its time is that of the first run to reach the accuracy.
"""

import json
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from benchmarks.baselines.models import RESNET
from benchmarks.results import BenchmarkResult
from benchmarks.timing import ProcessResult, run_python
from benchmarks.workspace import Workspace

_MAX_EPOCHS = {"cnn": 16, RESNET: 4}
_BUDGET_FRACTIONS = (0.25, 0.5, 1)
_AUCURRICULUM_PYTHON = Path(sys.prefix, "aucurriculum", "bin", "python")


@dataclass(frozen=True)
class _TrainingRunner:
    """Trains `model` on `table` by each method. Every result has the metric `accuracy`."""

    workspace: Workspace
    table: Path
    model: str

    def run_ticrl(self, epochs: float) -> ProcessResult:
        output_directory = self.workspace.create_directory()
        flags = "--model", self.model, "--epochs", epochs, "--out", output_directory
        cold_cache = self.workspace.create_directory()
        process = self.workspace.run_ticrl("fit", self.table, *flags, cache=cold_cache)
        accuracy = json.loads((output_directory / "result.json").read_bytes())["test_accuracy"]
        return replace(process, stdout=json.dumps({"accuracy": accuracy}))

    def run_pytorch(self, epochs: float, *flags: str) -> ProcessResult:
        arguments = self.table, self.model, self._count_views(epochs), *flags
        return run_python("-m", "benchmarks.baselines.training", *arguments)

    def run_cleanlab(self, epochs: float) -> ProcessResult:
        return self.run_pytorch(epochs, "--clean")

    def run_aucurriculum(self, epochs: float) -> ProcessResult:
        output_directory = self.workspace.create_directory()
        arguments = self.table, self.model, self._count_views(epochs), output_directory
        module = "benchmarks.peers.aucurriculum_training"
        return run_python("-m", module, *arguments, executable=_AUCURRICULUM_PYTHON)

    def _count_views(self, epochs: float) -> int:
        return round(epochs * self.table.read_text().count(",train\n"))


def benchmark_time_to_accuracy(workspace: Workspace) -> Iterator[BenchmarkResult]:
    """Compare TiCRL with the fastest other method, for each model and level of label noise."""
    for model, max_epochs in _MAX_EPOCHS.items():
        for label_noise in (0.0, 0.3):
            runner = _TrainingRunner(workspace, workspace.write_label_table(label_noise), model)
            run_pytorch = cache(runner.run_pytorch)
            target = run_pytorch(float(max_epochs)).metrics["accuracy"]
            best_name, best = "PyTorch", _train_until("PyTorch", run_pytorch, target, max_epochs)
            peers = {"cleanlab": runner.run_cleanlab, "aucurriculum": runner.run_aucurriculum}
            for name, run_peer in peers.items():
                peer = _train_until(name, run_peer, target, max_epochs, max_seconds=best.seconds)
                if peer.metrics["accuracy"] >= target and peer.seconds < best.seconds:
                    best_name, best = name, peer
            process = _train_until("TiCRL", runner.run_ticrl, target, max_epochs)
            status = "" if process.metrics["accuracy"] >= target else ", **not reached**"
            workload = (
                f"`{model}`, {label_noise:.0%} label noise, to {target:.1%}{status}. "
                f"Fastest baseline: {best_name}"
            )
            yield BenchmarkResult.from_processes(workload, process, best)


def _train_until(
    name: str,
    run_training: Callable[[float], ProcessResult],
    target_accuracy: float,
    max_epochs: float,
    max_seconds: float = math.inf,
) -> ProcessResult:
    """Return the first run that reaches `target_accuracy` or exceeds `max_seconds`, or the last."""
    for fraction in _BUDGET_FRACTIONS:
        epochs = float(fraction * max_epochs)
        process = run_training(epochs)
        accuracy, seconds = process.metrics["accuracy"], process.seconds
        print(f"{name}, {epochs:g} epochs: {accuracy:.1%} in {seconds:.0f} s", file=sys.stderr)
        if accuracy >= target_accuracy or seconds > max_seconds:
            break
    return process
