"""Score the difficulty of the training pages: the first step of every workflow on labeled data."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.console import log_message
from ticrl.curriculum.base import DifficultyRanking
from ticrl.curriculum.soft_targets import SOFT_TARGETS, dump_soft_targets
from ticrl.data.color import CachedPages, ColorPixels, load_color_pixels
from ticrl.data.dataset import Dataset
from ticrl.data.label_noise import LabelNoiseKind, inject_label_noise
from ticrl.data.readers.base import format_names
from ticrl.data.split_files import write_splits
from ticrl.data.unlabeled import UnlabeledPages
from ticrl.models.spec import ArraySource
from ticrl.random_streams import create_rng
from ticrl.report import write_report
from ticrl.runtime.context import RayContext
from ticrl.scoring.config import ScorerConfig
from ticrl.scoring.difficulty import DifficultyComponents, compute_components
from ticrl.scoring.feature_cache import (
    FeatureBatch,
    FeatureRequest,
    FeaturizedDataset,
    PageFeatures,
    load_or_extract_features,
)
from ticrl.scoring.linear_probe import RidgeProbe
from ticrl.scoring.teacher import Teacher
from ticrl.scoring.trusted_labels import TrustedLabels
from ticrl.storage import artifacts
from ticrl.storage.shards import ShardedArray
from ticrl.storage.tables import write_table
from ticrl.workflows.config import RunConfig
from ticrl.workflows.context import Measurer, Preset, Quality, RunContext, document_run_arguments
from ticrl.workflows.manifest import build_score_inputs
from ticrl.workflows.run_directory import Location, RunDirectory

# With fewer pages, extraction in this process takes little longer than starting Ray's workers.
_MIN_PAGES_FOR_RAY = 5000
_MAX_LOGGED_CLASSES = 100


@dataclass(frozen=True)
class ScoredDataset:
    """A dataset with the features of all pages, and the difficulty of the training pages."""

    dataset: Dataset
    featurized: FeaturizedDataset
    components: DifficultyComponents
    difficulty: NDArray[np.float64]
    ranking: DifficultyRanking

    @cached_property
    def label_issues(self) -> pd.DataFrame:
        """The training pages to check, indexed by their position in the training split."""
        issues = self.components.probe.find_label_issues(self.ranking.labels, self.dataset.classes)
        return issues[~self.dataset.trusted[self.featurized.train_indices][issues.index]]

    def compute_probe_logits(self, indices: NDArray[np.intp]) -> NDArray[np.float32]:
        """Return the probe's logits for the validation or test pages at `indices`."""
        features, probe = self.featurized.features.select_rows(indices), self.components.probe
        if isinstance(probe, Teacher):
            return probe.compute_logits(features.embeddings)
        return probe.compute_logits(features.get_primary_embeddings())

    def to_table(self) -> pd.DataFrame:
        """Return `scores.csv`: one row per page, with scores for the training pages only."""
        pages = self.dataset.table[["path", "page", "label", "split"]]
        scores = self.components.table.join(self.label_issues)
        scores = scores.set_axis(pd.Index(self.featurized.train_indices))
        scores.insert(0, "difficulty", self.difficulty)
        scores["admitted_at"] = self.ranking.inclusion_threshold
        table = pages.join(scores)
        if (self.featurized.labels != self.dataset.labels).any():
            noisy_labels = np.array(self.dataset.classes)[self.featurized.labels]
            table = table.assign(label=noisy_labels, original_label=pages["label"])
        return table


@document_run_arguments
def score(
    data: Location,
    out: Location | None = None,
    *,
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
    """Score the difficulty of each training page. Write `scores.csv`, and return its table."""
    context = RunContext.from_arguments(locals())
    context.log_unused_settings()
    with context.ray:
        dataset = context.load_dataset()
        with context.open_directory(build_score_inputs(dataset, context.config)) as directory:
            scored = write_scores(dataset, context, directory)
            refresh_report(directory, context)
    log_message(f"Wrote {directory}.")
    return scored.to_table()


def write_scores(dataset: Dataset, context: RunContext, directory: RunDirectory) -> ScoredDataset:
    """Run the `data` and `score` steps. An existing `scores.csv` is kept."""
    write_dataset_tables(dataset, directory)
    start_time = time.perf_counter()
    scored = score_dataset(dataset, context.config, context.ray)
    probe, issue_count = scored.components.probe, len(scored.label_issues)
    if not directory.has_file(artifacts.SCORES):
        seconds = round(time.perf_counter() - start_time, 2)
        summary = summarize_label_noise(probe, issue_count) | {"seconds": seconds}
        if isinstance(probe, Teacher):
            directory.write_bytes(SOFT_TARGETS, dump_soft_targets(probe.posterior, dataset.classes))
        directory.write_text(artifacts.SCORING, json.dumps(summary, indent=2) + "\n")
        write_table(directory, artifacts.SCORES, scored.to_table())
    log_message(
        f"Scored {len(scored.ranking):,} training pages. {probe.describe_label_noise()} "
        f"Pages to check: {issue_count:,}."
    )
    return scored


def summarize_label_noise(probe: Teacher | RidgeProbe, issue_count: int) -> dict[str, Any]:
    """Return the keys that `scoring.json` and `audit.json` share."""
    summary: dict[str, Any] = {"label_noise": probe.label_noise}
    if isinstance(probe, Teacher):
        summary["label_noise_interval"] = [probe.noise.low, probe.noise.high]
        summary["label_issue_count"] = issue_count
    return summary


def refresh_report(directory: RunDirectory, context: RunContext) -> None:
    """Rewrite an existing report, for a command that does not write one by itself."""
    if directory.has_file(artifacts.REPORT) or context.thumbnails is not None:
        write_report(directory, thumbnails=context.thumbnails)


def write_dataset_tables(dataset: Dataset, directory: RunDirectory) -> None:
    """Run the `data` step: write the splits, skipped files and findings, and log their counts."""
    write_splits(directory, dataset.table, dataset.keys, dataset.root)
    write_table(directory, artifacts.KEYS, dataset.table[["path", "page"]].assign(key=dataset.keys))
    write_table(directory, artifacts.SKIPPED, dataset.skipped)
    write_table(directory, artifacts.FINDINGS, dataset.findings)
    split_sizes = ", ".join(
        f"{len(dataset.get_split_indices(split)):,} {split}" for split in ("train", "val", "test")
    )
    skipped_count = len(dataset.skipped)
    hint = f" (see {artifacts.SKIPPED})" if skipped_count else ""
    log_message(
        f"Read {dataset.file_count - skipped_count:,} of {dataset.file_count:,} files, "
        f"{skipped_count:,} skipped{hint}: "
        f"{len(dataset.table):,} pages in {len(dataset.classes)} classes ({split_sizes})."
    )
    log_message(f"Classes: {format_names(dataset.classes, _MAX_LOGGED_CLASSES)}.")
    for note in dataset.notes:
        log_message(note)


def log_unlabeled_pages(pages: UnlabeledPages) -> None:
    """Log the count of `pages`, and the files and pages that were left out."""
    for path, reason in pages.skipped.to_numpy():
        log_message(f"Skipped the unlabeled file {path}: {reason}.")
    log_message(f"Unlabeled pages: {len(pages.keys):,}.", *pages.notes)


def score_dataset(dataset: Dataset, config: RunConfig, ray_context: RayContext) -> ScoredDataset:
    """Compute the difficulty of the training pages, from their own features and labels only."""
    featurized = featurize_dataset(dataset, config, ray_context)
    components = compute_components(
        featurized.features.select_rows(featurized.train_indices),
        featurized.labels[featurized.train_indices],
        featurized.num_classes,
        config.measurer,
        config.seed,
        featurized.select_trusted(featurized.train_indices),
    )
    difficulty = components.compute_difficulty(config.measurer, config.seed)
    ranking = DifficultyRanking.from_components(components, config.measurer, config.seed)
    return ScoredDataset(dataset, featurized, components, difficulty, ranking)


def featurize_dataset(
    dataset: Dataset, config: RunConfig, ray_context: RayContext
) -> FeaturizedDataset:
    """Extract all pages' features, and apply `label_noise` to the train and val splits."""
    labels, num_classes = dataset.labels.copy(), len(dataset.classes)
    train_indices = dataset.get_split_indices("train")
    val_indices = dataset.get_split_indices("val")
    rng = create_rng("label_noise", config.seed)
    for indices in (train_indices, val_indices):
        labels[indices] = inject_label_noise(
            labels[indices], config.label_noise, num_classes, rng, config.label_noise_kind
        )
    labels[dataset.trusted] = dataset.labels[dataset.trusted]
    trusted = TrustedLabels(dataset.trusted, dataset.original_labels)
    features = extract_features(dataset, config.measurer, ray_context)
    return FeaturizedDataset(
        dataset.pixels,
        features,
        labels,
        num_classes,
        train_indices,
        val_indices,
        trusted if dataset.trusted.any() else None,
    )


def load_images(
    dataset: CachedPages, scorer_config: ScorerConfig, ray_context: RayContext
) -> ShardedArray | ColorPixels:
    """Return the pages in RGB if any has color and the measurer keeps it, and otherwise gray."""
    if scorer_config.name != "teacher":
        return dataset.pixels
    return load_color_pixels(dataset, ray_context.mapper) or dataset.pixels


def extract_features(
    dataset: CachedPages,
    scorer_config: ScorerConfig,
    ray_context: RayContext,
    *,
    color: bool = True,
) -> PageFeatures:
    """Load the cached features, and extract the missing ones locally or on Ray."""

    # The imports are local, so that a fully cached dataset imports neither torch nor Ray Data.
    def extract_missing(request: FeatureRequest, pixels: ArraySource) -> Iterator[FeatureBatch]:
        if len(pixels) < _MIN_PAGES_FOR_RAY and not ray_context.is_ray_initialized:
            from ticrl.scoring.embeddings import extract_features_local

            return extract_features_local(request, pixels)
        ray_context.connect()
        from ticrl.distributed.batch_jobs import extract_features_on_ray

        return extract_features_on_ray(request, pixels, ray_context.resources)

    encoder_configs = scorer_config.get_encoder_configs()
    images = load_images(dataset, scorer_config, ray_context) if color else dataset.pixels
    return load_or_extract_features(dataset.keys, images, encoder_configs, extract_missing)
