"""Compare the noise-corrected accuracy of `ticrl evaluate` with the true one, on Tobacco-3482.

    python -m experiments.noisy_test_labels DATA_ROOT [--quality fast]

The teacher learns from the training split, and predicts the test pages that have exactly one
reviewed label. The embeddings are cached, so an interrupted run resumes.
"""

from pathlib import Path

import cyclopts
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from experiments.teacher_data import Datasets
from ticrl.data.label_noise import inject_label_noise
from ticrl.scoring.accuracy_estimate import estimate_true_accuracy
from ticrl.scoring.teacher import fit_teacher
from ticrl.workflows.context import Quality, RunContext
from ticrl.workflows.score import featurize_dataset

FLIPS = [(0.05, "uniform"), (0.12, "uniform"), (0.12, "pair"), (0.3, "uniform")]
SEED_COUNT = 10


def measure_estimates(root: Path, quality: Quality = "best") -> None:
    """Print a table for a teacher of the reviewed labels, and for one of the published labels."""
    datasets = Datasets(root, Path())
    context = RunContext.create(datasets.get_location("tobacco-3482", 0), quality=quality)
    with context.ray:
        dataset = context.load_dataset()
        features = featurize_dataset(dataset, context.config, context.ray).features
    reviewed = datasets.read_reviewed_labels()
    names = dataset.table["path"].map(reviewed[reviewed.str.len() == 1].str[0])
    true_labels = pd.Index(dataset.classes).get_indexer(names)
    test = np.intersect1d(dataset.get_split_indices("test"), np.flatnonzero(true_labels >= 0))
    for name, labels in (("reviewed", true_labels), ("published", dataset.labels)):
        train = np.intersect1d(dataset.get_split_indices("train"), np.flatnonzero(labels >= 0))
        embeddings = features.select_rows(train).embeddings
        teacher = fit_teacher(embeddings, labels[train], len(dataset.classes))
        probabilities = teacher.predict_proba(features.select_rows(test).embeddings)
        print(f"Trained on the {name} labels.")
        print_estimates(probabilities, true_labels[test], dataset.labels[test])


def print_estimates(
    probabilities: NDArray[np.floating],
    true_labels: NDArray[np.int64],
    published_labels: NDArray[np.int64],
) -> None:
    """Print one row for each kind of test labels, with means over the seeds of the flips."""
    predictions = probabilities.argmax(1)
    true_accuracy = np.mean(predictions == true_labels)
    cases = [("reviewed", true_labels), ("published", published_labels)]
    for fraction, kind in FLIPS:
        for seed in range(SEED_COUNT):
            rng = np.random.default_rng(seed)
            labels = inject_label_noise(true_labels, fraction, probabilities.shape[1], rng, kind)
            cases.append((f"{fraction:.0%} {kind}", labels))
    rows = []
    for name, labels in cases:
        estimate = estimate_true_accuracy(probabilities, labels, np.zeros(len(labels), bool))
        row = {
            "labels": name,
            "wrong": np.mean(labels != true_labels),
            "measured": np.mean(predictions == labels),
            "reported": estimate is not None,
        }
        if estimate:
            is_covered = float(estimate.low <= true_accuracy <= estimate.high)
            row |= {"estimate": estimate.accuracy, "low": estimate.low, "high": estimate.high}
            row |= {"covered": is_covered}
        rows.append(row)
    print(f"True accuracy on {len(true_labels):,} pages: {true_accuracy:.1%}")
    print(pd.DataFrame(rows).groupby("labels", sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    cyclopts.run(measure_estimates)
