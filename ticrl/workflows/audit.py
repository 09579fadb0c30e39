"""List a dataset's label errors, duplicates, leaks and blank pages, without modifying it."""

import json
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.console import log_message, print_table
from ticrl.data.corrected_dataset import load_unreviewed_pages
from ticrl.data.dataset import Dataset
from ticrl.data.label_noise import LabelNoiseKind
from ticrl.data.unlabeled import UnlabeledPages
from ticrl.errors import InputError
from ticrl.report import write_report
from ticrl.scoring.difficulty import fit_scoring_probe
from ticrl.scoring.linear_probe import RidgeProbe
from ticrl.scoring.teacher import Teacher
from ticrl.storage import artifacts
from ticrl.storage.tables import write_table
from ticrl.workflows.context import Measurer, Preset, Quality, RunContext, document_run_arguments
from ticrl.workflows.manifest import build_data_inputs, build_score_inputs
from ticrl.workflows.review import write_review
from ticrl.workflows.run_directory import Location, RunDirectory, StepInputs, serialize_inputs
from ticrl.workflows.score import (
    featurize_dataset,
    log_unlabeled_pages,
    summarize_label_noise,
    write_dataset_tables,
)

_COLUMNS = [
    "kind",
    "path",
    "page",
    "label",
    "suggested_label",
    "wrong_probability",
    "other_path",
    "other_page",
]
_WRONG_LABEL = "wrong-label"
# A key in run.json.
_UNCORRECTED_PAGES = "uncorrected_pages"


@document_run_arguments
def audit(
    data: Location,
    out: Location | None = None,
    *,
    unlabeled: Location | None = None,
    seed: int | None = None,
    config: Location | None = None,
    preset: Preset | None = None,
    measurer: Measurer | None = None,
    quality: Quality | None = None,
    splits: Location | None = None,
    corrections: Location | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    label_noise: float | None = None,
    label_noise_kind: LabelNoiseKind | None = None,
    thumbnails: bool | None = None,
    address: str | None = None,
    workers: int | None = None,
    cpus_per_worker: float | None = None,
    gpus_per_worker: float | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Find label errors, duplicates, leaks and blank pages. Write `audit.csv`, and return it.

    Also write `review.html`, which saves a file for `corrections`.

    Parameters
    ----------
    unlabeled
        Further pages. `review.html` lists those that are most worth labeling.
    """
    context = RunContext.from_arguments(locals())
    context.log_unused_settings()
    with context.ray:
        dataset = context.load_dataset()
        unlabeled_pages = _load_unlabeled_pages(context, dataset)
        inputs = build_score_inputs(dataset, context.config)
        steps = {"data": inputs["data"], "audit": inputs["score"]}
        if dataset.uncorrected is not None:
            source_digest = build_data_inputs(dataset.uncorrected)["data"]["pages"]
            steps["audit"][_UNCORRECTED_PAGES] = source_digest
        with context.open_directory(steps, partial(_replace_corrections, steps)) as directory:
            write_dataset_tables(dataset, directory)
            featurized = featurize_dataset(dataset, context.config, context.ray)
            # The labels of all splits are audited, so the probe is fitted on all of them.
            probe = fit_scoring_probe(
                featurized.features,
                featurized.labels,
                featurized.num_classes,
                context.config.measurer,
                featurized.trusted,
            )
            findings = _collect_findings(dataset, featurized.labels, probe)
            issue_count = int(findings["suggested_label"].count())
            summary = summarize_label_noise(probe, issue_count)
            directory.write_text(artifacts.AUDIT_SUMMARY, json.dumps(summary, indent=2) + "\n")
            write_table(directory, artifacts.AUDIT, findings)
            write_report(directory, thumbnails=context.thumbnails)
            page_count = write_review(
                directory, context, dataset, unlabeled_pages, featurized.labels, probe, issue_count
            )
    _print_summary(dataset, findings, probe.describe_label_noise())
    log_message(
        f"Wrote {directory}.",
        f"Open {directory / artifacts.REVIEW} to review {page_count:,} pages, and pass the file "
        "that it saves as --corrections.",
    )
    return findings


def _load_unlabeled_pages(context: RunContext, dataset: Dataset) -> UnlabeledPages | None:
    if context.unlabeled is None:
        return None
    pages = load_unreviewed_pages(context.unlabeled, dataset, mapper=context.ray.mapper)
    if pages is not None:
        log_unlabeled_pages(pages)
    return pages


def _replace_corrections(steps: StepInputs, directory: RunDirectory) -> None:
    """Let `steps` replace an audit that differs only in its corrections, as in the next round."""
    stored = directory.read_steps()
    if stored.keys() != steps.keys():
        return
    requested = {step: serialize_inputs(inputs) for step, inputs in steps.items()}

    def omit_corrections(inputs: StepInputs) -> tuple[str, dict[str, Any]]:
        settings = dict(inputs["audit"])
        return settings.pop(_UNCORRECTED_PAGES, inputs["data"]["pages"]), settings

    if stored == requested or omit_corrections(stored) != omit_corrections(requested):
        return
    if _UNCORRECTED_PAGES in stored["audit"] and _UNCORRECTED_PAGES not in requested["audit"]:
        raise InputError(
            f"The audit in {directory} had --corrections. Without them, the file that "
            f"{artifacts.REVIEW} saves would lack the earlier reviews. Pass the latest corrections "
            "file, or another --out."
        )
    directory.remove_file(artifacts.SPLITS)
    directory.write_steps(requested)


def _collect_findings(
    dataset: Dataset, labels: NDArray[np.int64], probe: Teacher | RidgeProbe
) -> pd.DataFrame:
    pages = dataset.table[["path", "page"]].assign(label=np.array(dataset.classes)[labels])
    label_issues = probe.find_label_issues(labels, dataset.classes).join(pages)
    label_issues = label_issues[~dataset.trusted[label_issues.index]]
    data_issues = dataset.findings.merge(pages, how="left", on=["path", "page"])
    findings = pd.concat([label_issues.assign(kind=_WRONG_LABEL), data_issues], ignore_index=True)
    return findings.reindex(columns=_COLUMNS).astype({"page": "Int64", "other_page": "Int64"})


def _print_summary(dataset: Dataset, findings: pd.DataFrame, noise_summary: str) -> None:
    counts = pd.crosstab(dataset.table["label"], dataset.table["split"])
    counts = counts.reindex(columns=["train", "val", "test"], fill_value=0)
    issue_counts = findings.loc[findings["kind"] == _WRONG_LABEL, "label"].value_counts()
    counts["label_issues"] = issue_counts.reindex(counts.index, fill_value=0)
    print_table(counts.rename_axis(index="class").reset_index())
    kind_counts = ", ".join(
        f"{count:,} {kind}" for kind, count in findings["kind"].value_counts().items()
    )
    log_message(f"{noise_summary} Findings: {kind_counts or 'none'}.")
