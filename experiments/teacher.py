"""The teacher, the students and the cascade, beside two simple alternatives.

Usage: python -m experiments.teacher NAME... [--seeds 0 --seeds 1] [--data DIRECTORY]

Each fit is one `ticrl.fit` call and one row of `results/teacher.csv`. Finished rows are skipped, so
an interrupted run resumes, and several processes can run different names or seeds.
"""

import json
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np
import pandas as pd
from filelock import FileLock
from sklearn.metrics import roc_auc_score

import ticrl
from experiments.runner import RESULTS_DIRECTORY
from experiments.teacher_baselines import BASELINES, evaluate_baseline
from experiments.teacher_data import Datasets
from ticrl.curriculum.soft_targets import SOFT_TARGETS, load_soft_targets
from ticrl.models.device import configure_malloc
from ticrl.models.hub import DEFAULT_ENCODER

RESULTS = RESULTS_DIRECTORY / "teacher.csv"
NOISE_SETTINGS: dict[str, dict[str, Any]] = {
    "none": {},
    "uniform": {"label_noise": 0.3},
    "pair": {"label_noise": 0.3, "label_noise_kind": "pair"},
}
_CNN = {"model": "cnn-small"}
_NO_DISTILLATION = {"classifier.distillation_weight": 0}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "resnet-standard": {"schedule": "standard"},
    "probe": {"model": "probe"},
    "standard": _CNN | {"schedule": "standard"},
    "selection": _CNN | _NO_DISTILLATION | {"classifier.teacher_weight": 0},
    "posteriors": _CNN | _NO_DISTILLATION,
    "distillation": _CNN,
    "cascade": _CNN | {"deliver": "cascade"},
    "unlabeled": _CNN,
    "encoder": {"model": DEFAULT_ENCODER, "schedule": "standard"},
}
_UNLABELED_COUNT = 2080


@dataclass(frozen=True)
class Experiment:
    """Every combination of `variants` and `noises` on one dataset."""

    dataset: str
    variants: tuple[str, ...]
    noises: tuple[str, ...] = ("none",)
    settings: dict[str, Any] = field(default_factory=dict)


_ALL_NOISES = tuple(NOISE_SETTINGS)
EXPERIMENTS = {
    "default": Experiment("rvl-cdip", ("default", "resnet-standard")),
    "students": Experiment("rvl-cdip", ("standard", "cascade"), _ALL_NOISES),
    "ablation": Experiment("rvl-cdip", ("selection", "posteriors"), _ALL_NOISES),
    "baselines": Experiment("rvl-cdip", BASELINES, _ALL_NOISES),
    "few-labels": Experiment("rvl-cdip-800", ("probe", "svc")),
    "unlabeled": Experiment("rvl-cdip-600", ("standard", "unlabeled"), settings={"epochs": 80}),
    "tobacco-default": Experiment("tobacco-3482", ("default",)),
    "tobacco": Experiment("tobacco-3482", ("standard", "distillation", "svc", "probe")),
    "encoder": Experiment("rvl-cdip", ("encoder",)),
}


def main(
    *names: str,
    seeds: tuple[int, ...] = (0, 1, 2),
    data: Path = Path("../shared/data"),
    out: Path = Path("runs/experiments/teacher"),
) -> None:
    """Run the missing fits of the experiments `names`. `python -m experiments` then tabulates."""
    if unknown := set(names) - EXPERIMENTS.keys():
        raise SystemExit(f"Unknown experiment {min(unknown)!r}. Choose from: {list(EXPERIMENTS)}.")
    configure_malloc()
    datasets = Datasets(data.resolve(), out / "data")
    for experiment in (EXPERIMENTS[name] for name in names):
        for seed in seeds:
            for noise in experiment.noises:
                for variant in experiment.variants:
                    key = {"dataset": experiment.dataset, "variant": variant, "noise": noise}
                    _run_missing_fit(key | {"seed": seed}, experiment, datasets, out)


def _run_missing_fit(
    key: dict[str, Any], experiment: Experiment, datasets: Datasets, output_directory: Path
) -> None:
    if RESULTS.exists() and (pd.read_csv(RESULTS)[list(key)] == pd.Series(key)).all(axis=1).any():
        return
    location = datasets.get_location(key["dataset"], key["seed"])
    settings = NOISE_SETTINGS[key["noise"]] | {"seed": key["seed"]}
    start_time = time.process_time()
    if key["variant"] in BASELINES:
        pages, row = evaluate_baseline(key["variant"], location, settings)
    else:
        settings |= VARIANTS[key["variant"]] | experiment.settings
        if key["variant"] == "unlabeled":
            arguments = key["dataset"], key["seed"], _UNLABELED_COUNT
            settings["unlabeled"] = datasets.link_unlabeled_pages(*arguments)
        run_directory = output_directory / "-".join(map(str, key.values()))
        row = ticrl.fit(location, run_directory, **settings).to_dict()
        del row["class_recall"]
        row |= _evaluate_noise_detection(run_directory)
        pages = pd.read_csv(run_directory / "pages.csv").query("split == 'test' and not leaked")
        shutil.rmtree(run_directory)  # A cascade's model file has 0.4 GB.
    if key["dataset"] == "tobacco-3482":
        reviewed = pages.join(datasets.read_reviewed_labels(), on="path", how="inner")
        pairs = zip(reviewed["predicted_label"], reviewed["reviewed_labels"], strict=True)
        row["reviewed_accuracy"] = np.mean([label in valid for label, valid in pairs])
    row |= {"test_pages": len(pages), "cpu_seconds": round(time.process_time() - start_time)}
    with FileLock(output_directory / "results.lock"):
        rows = [pd.read_csv(RESULTS)] if RESULTS.exists() else []
        table = pd.concat([*rows, pd.DataFrame([key | row])]).sort_values(list(key))
        table.round(5).to_csv(RESULTS, index=False)


def _evaluate_noise_detection(run_directory: Path) -> dict[str, float]:
    """Return the teacher's noise estimate, and its AUROC as a detector of the flipped labels."""
    summary = json.loads((run_directory / "scoring.json").read_bytes())
    low, high = summary["label_noise_interval"]
    row = {"noise_estimate": summary["label_noise"], "noise_low": low, "noise_high": high}
    scores = pd.read_csv(run_directory / "scores.csv").query("split == 'train'")
    if "original_label" in scores:
        posterior, classes = load_soft_targets(run_directory / SOFT_TARGETS)
        p_label = posterior[np.arange(len(scores)), pd.Index(classes).get_indexer(scores["label"])]
        row["auroc"] = roc_auc_score(scores["label"] != scores["original_label"], -p_label)
    return row


if __name__ == "__main__":
    cyclopts.run(main)
