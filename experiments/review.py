"""A simulated reviewer on Tobacco-3482's training split, who answers with its reviewed labels.

Usage: python -m experiments.review [--quality fast] [--seeds 0 --seeds 1] [--data DIRECTORY]

Each method and seed is one row of `results/review.csv`. Finished rows are skipped.
"""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import cyclopts
import numpy as np
import pandas as pd

from experiments.runner import RESULTS_DIRECTORY
from ticrl.data.corrected_dataset import apply_corrections
from ticrl.data.corrections import Corrections
from ticrl.data.dataset import Dataset
from ticrl.scoring.teacher import Teacher, fit_teacher
from ticrl.workflows.context import Quality, RunContext
from ticrl.workflows.review import rank_labeled_pages
from ticrl.workflows.score import featurize_dataset

RESULTS = RESULTS_DIRECTORY / "review.csv"
_ROUND_COUNT, _PAGES_PER_ROUND = 3, 100


@dataclass(frozen=True)
class Simulation:
    context: RunContext
    dataset: Dataset
    valid_labels: pd.Series
    """The list of valid classes by path. It is empty for a page of no class."""

    def review_pages(self, pages: pd.DataFrame) -> Dataset:
        """Return the dataset after a review of `pages`, through a corrections file."""
        valid = self.valid_labels[pages["path"]]
        labels = [
            label if label in classes else next(iter(classes), "")
            for label, classes in zip(pages["label"], valid, strict=True)
        ]
        rows = pages[["path"]].assign(label=labels, action=np.where(labels, "", "exclude"))
        with tempfile.TemporaryDirectory() as directory:
            rows.to_csv(path := Path(directory) / "corrections.csv", index=False)
            return apply_corrections(self.dataset, Corrections.read(path), None, None)

    def fit_teacher(self, dataset: Dataset, *, trusted: bool = True) -> tuple[Teacher, float]:
        """Return the teacher of the training split, and its accuracy on reviewed test labels."""
        featurized = featurize_dataset(dataset, self.context.config, self.context.ray)
        features, rows = featurized.features, featurized.train_indices
        teacher = fit_teacher(
            features.select_rows(rows).embeddings,
            featurized.labels[rows],
            featurized.num_classes,
            featurized.select_trusted(rows) if trusted else None,
        )
        rows = np.flatnonzero((dataset.table["split"] == "test") & ~dataset.leaked)
        predictions = teacher.compute_logits(features.select_rows(rows).embeddings).argmax(1)
        pairs = zip(predictions, self.valid_labels[dataset.table["path"][rows]], strict=True)
        return teacher, np.mean([dataset.classes[i] in valid for i, valid in pairs if valid])

    def count_bad_labels(self, pages: pd.DataFrame) -> int:
        pairs = zip(pages["label"], self.valid_labels[pages["path"]], strict=True)
        return sum(label not in valid for label, valid in pairs)

    def run_methods(self) -> list[dict[str, object]]:
        """Return a row for each way to choose the reviewed pages."""
        train = _select_training_pages(self.dataset)
        teacher, accuracy = self.fit_teacher(self.dataset)
        results = {"none": (train.table[:0], accuracy)}
        losses = -teacher.loo_logits[np.arange(len(train.labels)), train.labels]
        by_loss = train.table.iloc[np.argsort(-losses)[: _ROUND_COUNT * _PAGES_PER_ROUND]]
        for method, pages in (("loss", by_loss), ("all", train.table)):
            results[method] = pages, self.fit_teacher(self.review_pages(pages), trusted=False)[1]

        pages, dataset = train.table[:0], self.dataset
        for _ in range(_ROUND_COUNT):
            remaining = _select_training_pages(dataset)
            ranked = rank_labeled_pages(self.context, remaining, remaining.labels, teacher)
            pages = pd.concat([pages, ranked.head(_PAGES_PER_ROUND)])
            teacher, accuracy = self.fit_teacher(dataset := self.review_pages(pages))
        results["audit"] = pages, accuracy
        return [
            {
                "method": method,
                "training_pages": len(train.table),
                "bad_labels": self.count_bad_labels(train.table),
                "reviews": len(pages),
                "found": self.count_bad_labels(pages),
                "reviewed_accuracy": round(accuracy, 5),
            }
            for method, (pages, accuracy) in results.items()
        ]


def _select_training_pages(dataset: Dataset) -> Dataset:
    """Return the training split of the fields that `rank_labeled_pages` reads."""
    rows = dataset.get_split_indices("train")
    return replace(
        dataset,
        table=dataset.table.iloc[rows].reset_index(drop=True),
        labels=dataset.labels[rows],
        keys=dataset.keys[rows],
        pixels=dataset.pixels.select_rows(rows),
        trusted=dataset.trusted[rows],
        uncorrected=dataset.uncorrected and _select_training_pages(dataset.uncorrected),
    )


def main(
    *,
    quality: Quality = "best",
    seeds: tuple[int, ...] = (0, 1, 2),
    data: Path = Path("../shared/data"),
) -> None:
    """Simulate the missing seeds, and print the mean of each method."""
    reviewed = pd.read_csv(data / "tobacco-3482-reviewed.csv", keep_default_na=False)
    names = reviewed["reviewed_labels"].mask(reviewed["reviewed_labels"] == "?", reviewed["label"])
    valid_labels = names.str.findall("[^|]+").set_axis(reviewed["path"].str.partition("/")[2])
    table = pd.read_csv(RESULTS) if RESULTS.exists() else pd.DataFrame(columns=["quality", "seed"])
    for seed in seeds:
        if ((table["quality"] == quality) & (table["seed"] == seed)).any():
            continue
        context = RunContext.create(data / "tobacco-3482", seed=seed, quality=quality)
        with context.ray:
            rows = Simulation(context, context.load_dataset(), valid_labels).run_methods()
        table = pd.concat([table, pd.DataFrame(rows).assign(quality=quality, seed=seed)])
        table.to_csv(RESULTS, index=False, float_format="%g")
    table["recall"] = table["found"] / table["bad_labels"]
    print(table.groupby(["quality", "method"])[["recall", "reviewed_accuracy"]].mean().round(3))


if __name__ == "__main__":
    cyclopts.run(main)
