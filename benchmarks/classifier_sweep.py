"""Compare the classifier sweep with the default fit, and with plain Optuna at twice its time.

Usage: python -m benchmarks.classifier_sweep [SOURCE...] [--minutes 30] [--pages 2500]
"""

import json
import tempfile
from pathlib import Path

import cyclopts

from benchmarks.timing import run_python
from benchmarks.workspace import Workspace


def main(
    *sources: Path, minutes: float = 30, pages: int = 2500, flags: list[str] | None = None
) -> None:
    """Print a Markdown table of test accuracies and wall-clock times, from the files to the result.

    Parameters
    ----------
    sources
        Directories of scans with one subdirectory per class. Defaults to synthetic pages.
    minutes
        The time limit of TiCRL's trials. Optuna gets twice the sweep's wall-clock time.
    pages
        The number of pages to take from each source. It should not exceed the source's size.
    flags
        Further flags for `ticrl sweep` and `ticrl fit`, such as `--flags=--quality=fast`.
    """
    print("| Dataset | Method | Test accuracy | Minutes |\n|---|---|---:|---:|")
    for source in sources or [None]:
        with tempfile.TemporaryDirectory() as root:
            workspace = Workspace(source, pages, Path(root))
            table, name = workspace.write_label_table(), source.name if source else "synthetic"
            sweep_command = "sweep", "classifier", table, "--minutes", minutes
            for command in (("fit", table), sweep_command):
                # Each command has an empty cache, so its time includes the embeddings.
                out, cache = workspace.create_directory(), workspace.create_directory()
                process = workspace.run_ticrl(*command, "--out", out, *flags or (), cache=cache)
                accuracy = json.loads((out / "result.json").read_bytes())["test_accuracy"]
                _print_row(name, f"ticrl {command[0]}", accuracy, process.seconds)
            module = "benchmarks.baselines.optuna_search"
            process = run_python("-m", module, table, 2 * process.seconds / 60)
            _print_row(name, "Optuna and timm", process.metrics["accuracy"], process.seconds)


def _print_row(dataset: str, method: str, accuracy: float, seconds: float) -> None:
    print(f"| {dataset} | {method} | {accuracy:.1%} | {seconds / 60:.1f} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
