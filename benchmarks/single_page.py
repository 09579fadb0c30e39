"""The cost of one call of `Predictor.predict` per page, against one call for all pages.

Usage: python -m benchmarks.single_page DATA RUN... [--page-count 32]
"""

import time
from collections.abc import Sequence
from pathlib import Path

import cyclopts

from ticrl.data.files import find_files
from ticrl.inference.predictor import Predictor
from ticrl.models.device import configure_malloc


def main(data: Path, *runs: Path, page_count: int = 32, repeats: int = 3) -> None:
    """Print the CPU time per page for each model in `runs`, on evenly spaced files of `data`."""
    configure_malloc()
    files = find_files([str(data)])
    paths = files[:: max(1, len(files) // page_count)][:page_count]
    for run in runs:
        predictor = Predictor.load(run)
        predictor.predict(paths[0])
        single, batched = (
            min(_measure_cpu_seconds(predictor, calls) for _ in range(repeats)) / len(paths)
            for calls in ([[path] for path in paths], [paths])
        )
        print(
            f"{run}: {single * 1e3:.1f} ms alone, {batched * 1e3:.1f} ms in a batch, "
            f"ratio {single / batched:.2f}"
        )


def _measure_cpu_seconds(predictor: Predictor, calls: Sequence[list[str]]) -> float:
    start_time = time.process_time()
    for paths in calls:
        predictor.predict(paths)
    return time.process_time() - start_time


if __name__ == "__main__":
    cyclopts.run(main)
