"""Measure `--init` and `--refit` on RVL-CDIP. Repeating the command resumes it.

Usage: python -m experiments.updates DATA_ROOT OUTPUT_DIRECTORY
"""

from pathlib import Path

import cyclopts
import pandas as pd

import ticrl
from experiments.teacher_data import Datasets

_PAGE_COUNT = 800
_SHORT_EPOCHS = 4


def measure_updates(root: Path, output_directory: Path) -> None:
    """Print each model's accuracy and calibration error on pages that no run contains."""
    table = pd.read_csv(Datasets(root.absolute(), output_directory).get_location("rvl-cdip", 0))
    is_fresh = table["split"] == "test"
    pages, fresh_pages = (
        table.loc[rows, ["path", "label"]].sample(_PAGE_COUNT, random_state=0)
        for rows in (~is_fresh, is_fresh)
    )
    # The earlier data lacks a quarter of the pages, and two classes.
    earlier_pages = pages[: _PAGE_COUNT * 3 // 4]
    earlier_pages = earlier_pages[earlier_pages["label"].isin(sorted(set(pages["label"]))[2:])]
    data, earlier_data, fresh_data = (
        output_directory / f"{name}.csv" for name in ("pages", "earlier", "fresh")
    )
    for path, rows in {data: pages, earlier_data: earlier_pages, fresh_data: fresh_pages}.items():
        rows.to_csv(path, index=False)

    runs = output_directory / "runs"
    for model in ("cnn-small", "probe"):
        ticrl.fit(data, runs / model, model=model, quality="fast", refit=True)
    ticrl.fit(earlier_data, runs / "earlier", model="cnn-small", quality="fast")
    ticrl.fit(data, runs / "init", init=runs / "earlier", epochs=_SHORT_EPOCHS)
    ticrl.fit(data, runs / "scratch", model="cnn-small", quality="fast", epochs=_SHORT_EPOCHS)

    for name in ("cnn-small/evaluated", "cnn-small", "probe/evaluated", "probe", "scratch", "init"):
        evaluation = ticrl.evaluate(
            runs / name, fresh_data, output_directory / name.replace("/", "-")
        )
        print(f"{name}: {evaluation.accuracy:.1%}, calibration {evaluation.calibration_error:.3f}")


if __name__ == "__main__":
    cyclopts.run(measure_updates)
