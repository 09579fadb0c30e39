"""The tables of docs/results.md, from `results/teacher.csv`."""

from collections.abc import Callable

import pandas as pd

from experiments.runner import RESULTS_DIRECTORY
from ticrl.report.statistics import PairedDifference

Table = list[dict[str, str]]
"""One mapping from column title to cell text per row."""

_NOISE_TITLES = {
    "none": "Labels as they are",
    "uniform": "30% uniform flips",
    "pair": "30% pair flips",
}
# Each row's title, and the (variant, column) that has its accuracy.
_STUDENT_ROWS = {
    "`--schedule standard`": ("standard", "test_accuracy"),
    "Selection by difficulty": ("selection", "test_accuracy"),
    "Posteriors as targets": ("posteriors", "test_accuracy"),
    "and feature distillation (`--model cnn-small`)": ("cascade", "student_test_accuracy"),
    "and the cascade": ("cascade", "test_accuracy"),
}
_FROZEN_ROWS = {
    "SigLIP with an SVC": ("svc", "test_accuracy"),
    "All embeddings with a tuned SVC": ("svc-tuned", "test_accuracy"),
    "All embeddings with cleanlab": ("cleanlab", "test_accuracy"),
    "The teacher (`--model probe`)": ("cascade", "teacher_test_accuracy"),
}


def _load_rows(dataset: str, variant: str, noise: str = "none") -> pd.DataFrame:
    rows = pd.read_csv(RESULTS_DIRECTORY / "teacher.csv")
    is_match = (
        (rows["dataset"] == dataset) & (rows["variant"] == variant) & (rows["noise"] == noise)
    )
    return rows[is_match].set_index("seed")


def _format_accuracy(values: pd.Series, baseline: pd.Series | None = None) -> str:
    """Return the mean in percent, the paired gain over `baseline`, and the seed count."""
    if not len(values := 100 * values.dropna()):
        return "not run"
    details = [f"n={len(values)}"]
    if baseline is not None and len(gains := (values - 100 * baseline).dropna()):
        gain = PairedDifference.from_differences(gains)
        details.insert(0, gain.format_interval() if len(gains) > 2 else f"{gains.mean():+.1f}")
    return f"{values.mean():.1f} ({', '.join(details)})"


def _build_noise_table(rows: dict[str, tuple[str, str]]) -> Table:
    """Return one column per kind of noise, with gains over the first row."""
    table = []
    reference_variant, reference_column = next(iter(rows.values()))
    for title, (variant, column) in rows.items():
        cells = {"Model": title}
        for noise, noise_title in _NOISE_TITLES.items():
            baseline = _load_rows("rvl-cdip", reference_variant, noise)[reference_column]
            values = _load_rows("rvl-cdip", variant, noise)[column]
            cells[noise_title] = _format_accuracy(values, baseline if table else None)
        table.append(cells)
    return table


def _build_model_table(dataset: str, rows: dict[str, tuple[str, str]], *columns: str) -> Table:
    """Return one row per model, with gains over the first, and the further metrics `columns`."""
    reference_variant, reference_column = next(iter(rows.values()))
    reference, table = _load_rows(dataset, reference_variant), []
    for title, (variant, column) in rows.items():
        results = _load_rows(dataset, variant)
        baseline = reference[reference_column] if table else None
        cells = {"Model": title, "Accuracy": _format_accuracy(results[column], baseline)}
        for extra in columns:
            cells["Against reviewed labels"] = _format_accuracy(
                results[extra], reference[extra] if table else None
            )
        table.append(cells)
    return table


def _build_detection_table() -> Table:
    table = []
    for noise, title in _NOISE_TITLES.items():
        teacher = _load_rows("rvl-cdip", "standard", noise).mean(numeric_only=True)
        cleanlab = _load_rows("rvl-cdip", "cleanlab", noise)["auroc"].mean()
        rate, low, high = (100 * teacher[f"noise_{key}"] for key in ("estimate", "low", "high"))
        cells = {"Labels": title, "Estimate and interval": f"{rate:.1f} ({low:.1f} to {high:.1f})"}
        for name, auroc in (("AUROC", teacher["auroc"]), ("cleanlab's AUROC", cleanlab)):
            cells[name] = "" if pd.isna(auroc) else f"{auroc:.3f}"
        table.append(cells)
    return table


_ACCURACY = "test_accuracy"
TABLE_BUILDERS: dict[str, Callable[[], Table]] = {
    "default": lambda: _build_model_table(
        "rvl-cdip",
        {
            "ResNet-18, `--schedule standard`": ("resnet-standard", _ACCURACY),
            "ResNet-18 student": ("default", "student_test_accuracy"),
            "The teacher": ("default", "teacher_test_accuracy"),
            "The cascade (default `fit`)": ("default", _ACCURACY),
        },
    ),
    "students": lambda: _build_noise_table(_STUDENT_ROWS),
    "frozen": lambda: _build_noise_table(_FROZEN_ROWS),
    "detection": _build_detection_table,
    "few_labels": lambda: _build_model_table(
        "rvl-cdip-800",
        {"SigLIP with an SVC": ("svc", _ACCURACY), "`--model probe`": ("probe", _ACCURACY)},
    ),
    "unlabeled": lambda: _build_model_table(
        "rvl-cdip-600",
        {
            "`--schedule standard`": ("standard", _ACCURACY),
            "The teacher and `--unlabeled`": ("unlabeled", _ACCURACY),
        },
    ),
    "tobacco": lambda: _build_model_table(
        "tobacco-3482",
        {
            "`cnn-small`, `--schedule standard`": ("standard", _ACCURACY),
            "`cnn-small` student": ("distillation", _ACCURACY),
            "SigLIP with an SVC": ("svc", _ACCURACY),
            "`--model probe`": ("probe", _ACCURACY),
            "Default `fit`": ("default", _ACCURACY),
        },
        "reviewed_accuracy",
    ),
}
