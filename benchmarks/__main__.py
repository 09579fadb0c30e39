"""Usage: python -m benchmarks [CASE...] [--source DIRECTORY] [--sizes 200,2500]"""

import os
import tempfile
from pathlib import Path

import cyclopts

from benchmarks import agent_training, commands, latency, scale, time_to_accuracy
from benchmarks.results import TABLE_HEADER
from benchmarks.workspace import Workspace

# Case name: (benchmark function, default page counts).
CASES = {
    "steps": (latency.benchmark_latency, [10**6]),
    "scoring": (commands.benchmark_scoring, [200, 2500]),
    "training": (commands.benchmark_training, [200, 2500]),
    "predicting": (commands.benchmark_prediction, [200, 2500]),
    "race": (time_to_accuracy.benchmark_time_to_accuracy, [1600]),
    "search": (agent_training.benchmark_agent_training, [2500]),
    "scale": (scale.benchmark_dataset_size, [10**4, 10**5]),
    "workers": (scale.benchmark_worker_count, [10**4]),
    "rows": (scale.benchmark_global_steps, [10**5, 10**6]),
}


def main(*cases: str, source: Path | None = None, sizes: str | None = None) -> None:
    """Print a Markdown table of timings.

    Parameters
    ----------
    cases
        The cases to run. Defaults to all.
    source
        A directory of scans with one subdirectory per class. Defaults to synthetic pages.
    sizes
        Comma-separated page counts, which replace each case's defaults.
    """
    if unknown := set(cases) - CASES.keys():
        raise SystemExit(f"Unknown case {min(unknown)!r}. Choose from: {', '.join(CASES)}.")
    print(f"{os.cpu_count()} CPUs, load average {os.getloadavg()[0]:.1f}\n\n{TABLE_HEADER}")
    with tempfile.TemporaryDirectory() as root:
        for name in cases or CASES:
            run_benchmark, default_sizes = CASES[name]
            for page_count in map(int, sizes.split(",")) if sizes else default_sizes:
                workspace = Workspace(source, page_count, Path(root, str(page_count)))
                for result in run_benchmark(workspace):
                    print(result.format_row(page_count), flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
