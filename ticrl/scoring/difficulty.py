"""Compute each training page's difficulty and inclusion threshold from features and labels."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.models.spec import ArraySource
from ticrl.random_streams import create_rng
from ticrl.scoring.calibration import compute_cross_entropy
from ticrl.scoring.config import FEATURE_NAMES, SIMILARITY_EMBEDDING, ScorerConfig
from ticrl.scoring.feature_cache import PageFeatures, iter_chunks
from ticrl.scoring.features import PIXEL_FEATURE_NAMES
from ticrl.scoring.linear_probe import RidgeProbe, fit_probe
from ticrl.scoring.teacher import Teacher, fit_teacher
from ticrl.scoring.trusted_labels import TrustedLabels

# A high value of these features means a low difficulty.
_INVERTED_FEATURES = ["homogeneity", "similarity"]
# The weight of log(class size) in the loss. The probe's loss is high on every page of a rare class.
# At 0 such a class loses its correct labels; at 1 it keeps the incorrect ones that outnumber them.
_CLASS_SIZE_WEIGHT = 0.5
# At threshold d, at least a fraction of about d times this value is selected from every class.
_MIN_CLASS_FRACTION = 0.5
# Schedules omit the highest thresholds as label noise, and reviews concentrate on those pages.
_MAX_TRUSTED_THRESHOLD = 0.5


@dataclass(frozen=True)
class DifficultyComponents:
    """The unweighted inputs of the difficulty, so that other weights need no new probe."""

    table: pd.DataFrame
    """One row per training page, with the columns `FEATURE_NAMES` and `loss`."""
    labels: NDArray[np.int64]
    probe: Teacher | RidgeProbe
    trusted: TrustedLabels | None = None

    def compute_difficulty(self, config: ScorerConfig, seed: int) -> NDArray[np.float64]:
        """Return the weighted mean of the loss rank and the feature rank, in (0, 1].

        Except for the `paper` measurer, return the rank of that mean within the page's class.
        """
        features = _scale_min_max(self.table[list(FEATURE_NAMES)])
        features[_INVERTED_FEATURES] = 1 - features[_INVERTED_FEATURES]
        # The paper min-max scales this sum, which does not change its ranks.
        feature_rank = (features @ config.get_feature_weights(seed)).rank(pct=True)
        loss_rank, loss_weight = self.table["loss"].rank(pct=True), config.get_loss_weight()
        difficulty = loss_weight * loss_rank + (1 - loss_weight) * feature_rank
        if config.name != "paper":
            return rank_within_classes(difficulty.to_numpy(), self.labels)
        return np.asarray(difficulty)

    def compute_inclusion_thresholds(self, config: ScorerConfig, seed: int) -> NDArray[np.float64]:
        """Return the lowest curriculum threshold that selects each page."""
        thresholds = self.compute_difficulty(config, seed)
        if config.name != "paper" and config.class_shares != "equal":
            losses = self.table["loss"].to_numpy()
            thresholds = compute_inclusion_thresholds(thresholds, losses, self.labels)
        if self.trusted is None:
            return thresholds
        return np.minimum(thresholds, np.where(self.trusted.mask, _MAX_TRUSTED_THRESHOLD, np.inf))


def compute_components(
    train_features: PageFeatures,
    labels: NDArray[np.int64],
    num_classes: int,
    config: ScorerConfig,
    seed: int,
    trusted: TrustedLabels | None = None,
) -> DifficultyComponents:
    """Fit the probe, and compute the class similarity and the loss of each page.

    `train_features` must contain only the train split, so that no other split leaks into a score.
    """
    embeddings = train_features.get_primary_embeddings()
    similarity_embeddings = train_features.embeddings.get(SIMILARITY_EMBEDDING, embeddings)
    table = pd.DataFrame(train_features.pixel_features[:], columns=list(PIXEL_FEATURE_NAMES))
    table["similarity"] = compute_class_similarity(similarity_embeddings, labels, num_classes)
    probe = fit_scoring_probe(train_features, labels, num_classes, config, trusted)
    if config.name != "paper":
        table["loss"] = compute_cross_entropy(probe.loo_logits, labels)
    else:
        table["loss"] = _compute_random_head_loss(embeddings, labels, num_classes, seed)
    return DifficultyComponents(table, labels, probe, trusted)


def fit_scoring_probe(
    features: PageFeatures,
    labels: NDArray[np.int64],
    num_classes: int,
    config: ScorerConfig,
    trusted: TrustedLabels | None = None,
) -> Teacher | RidgeProbe:
    """Fit the probe of the measurer `config`: the teacher, or else the linear probe."""
    if config.name == "teacher":
        return fit_teacher(features.embeddings, labels, num_classes, trusted)
    return fit_probe(features.get_primary_embeddings(), labels, num_classes)


def compute_inclusion_thresholds(
    difficulty: NDArray[np.floating], losses: NDArray[np.floating], labels: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return each page's rank in (0, 1] over all classes. `difficulty` is its within-class rank.

    The order within a class is preserved, and classes with higher `losses` are included later.
    """
    loss_rank = _rank_values(losses + _CLASS_SIZE_WEIGHT * np.log(np.bincount(labels)[labels]))
    # The k-th easiest page of a class receives the k-th lowest loss rank of that class.
    reassigned_rank = np.empty(len(labels))
    reassigned_rank[np.lexsort((difficulty, labels))] = loss_rank[np.lexsort((loss_rank, labels))]
    return _rank_values(np.minimum(reassigned_rank, difficulty / _MIN_CLASS_FRACTION))


def rank_within_classes(
    values: NDArray[np.floating], labels: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return per-class percentile ranks in (0, 1]. Ranks up to d are a fraction d of each class."""
    return np.asarray(pd.Series(values).groupby(labels).rank(method="first", pct=True))


def compute_class_similarity(
    embeddings: ArraySource, labels: NDArray[np.int64], num_classes: int
) -> NDArray[np.float64]:
    """Return the cosine similarity between each embedding and the mean embedding of its class."""
    one_hot = np.eye(num_classes, dtype=np.float32)
    chunk_sums = [one_hot[labels[rows]].T @ chunk for rows, chunk in iter_chunks(embeddings)]
    centroids = _normalize_rows(np.sum(chunk_sums, axis=0))
    similarities = [
        np.einsum("ij,ij->i", _normalize_rows(chunk), centroids[labels[rows]])
        for rows, chunk in iter_chunks(embeddings)
    ]
    return np.concatenate(similarities, dtype=np.float64)


def _compute_random_head_loss(
    embeddings: ArraySource, labels: NDArray[np.int64], num_classes: int, seed: int
) -> NDArray[np.float64]:
    """Return the cross-entropy of an untrained head, initialized like `torch.nn.Linear`."""
    embedding_dim = embeddings[:1].shape[1]
    rng = create_rng("random_head", seed)
    parameters = rng.uniform(-1, 1, (embedding_dim + 1, num_classes)) / np.sqrt(embedding_dim)
    weights, bias = parameters[:-1], parameters[-1]
    logits = np.concatenate([chunk @ weights + bias for _, chunk in iter_chunks(embeddings)])
    return compute_cross_entropy(logits, labels)


def _rank_values(values: NDArray[np.floating]) -> NDArray[np.float64]:
    return np.asarray(pd.Series(values).rank(method="first", pct=True))


def _normalize_rows(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))


def _scale_min_max(table: pd.DataFrame) -> pd.DataFrame:
    return (table - table.min()) / (table.max() - table.min()).replace(0, 1)
