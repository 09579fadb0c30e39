"""Select the pages on which a reviewer's time is best spent."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from ticrl.scoring.feature_cache import PageFeatures
from ticrl.scoring.kernel_probe import ConcatenatedEmbeddings, KernelProbe, normalize_embeddings
from ticrl.scoring.linear_probe import RidgeProbe
from ticrl.scoring.teacher import Teacher
from ticrl.scoring.trusted_labels import add_residual_logits

# The prior is low, or pages that resemble an excluded one would displace all other questions.
_EXCLUSION_LOGIT = -5.0
_CANDIDATES_PER_SELECTED_PAGE = 10


def find_alternative_labels(
    probe: Teacher | RidgeProbe, labels: NDArray[np.int64]
) -> NDArray[np.intp]:
    """Return the most probable class other than its label, for each of `probe`'s training pages."""
    # The logits break the ties between classes whose posterior is negligible.
    scores = softmax(probe.loo_logits.astype(np.float64), axis=1) * 1e-6
    if isinstance(probe, Teacher):
        scores += probe.posterior
    scores[np.arange(len(labels)), labels] = -1
    return np.asarray(scores.argmax(axis=1), np.intp)


def estimate_exclusion_probability(
    probe: Teacher | RidgeProbe,
    features: PageFeatures,
    labels: NDArray[np.int64],
    is_reviewed: NDArray[np.bool_],
    is_excluded: NDArray[np.bool_],
) -> NDArray[np.float64]:
    """Return the probability that a reviewer would exclude each page, from the reviewed ones.

    The arguments describe the pages before the review, including those that it excluded.
    """
    if not is_excluded.any():
        return np.zeros(len(labels))
    logits = add_residual_logits(
        np.tile([0, _EXCLUSION_LOGIT], (len(labels), 1)),
        np.where(is_reviewed, is_excluded.astype(np.int64), -1),
        labels,
        *_get_kernel_inputs(probe, features),
    )
    return np.asarray(softmax(logits, axis=1)[:, 1])


def select_pages_to_label(
    probe: Teacher | RidgeProbe, features: PageFeatures, count: int
) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Return the indices of `count` unlabeled pages, best first, and their class probabilities.

    A page's priority is its uncertainty times its distance from the nearest selected page, so that
    a group of similar pages costs one question.
    """
    kernel_probe, embeddings = _get_kernel_inputs(probe, features)
    model = probe.probe if isinstance(probe, Teacher) else probe
    probabilities = softmax(model.compute_logits(embeddings), axis=1)
    uncertainty = 1 - np.diff(np.sort(probabilities.astype(np.float64))[:, -2:])[:, 0]
    candidates = np.argsort(-uncertainty, kind="stable")[: _CANDIDATES_PER_SELECTED_PAGE * count]
    normalized = normalize_embeddings(embeddings[candidates], kernel_probe.mean, kernel_probe.scale)
    distances = np.ones(len(candidates))
    selected: list[int] = []
    for _ in range(min(count, len(candidates))):
        priorities = uncertainty[candidates] * distances
        priorities[selected] = -np.inf
        selected.append(int(priorities.argmax()))
        distances = np.minimum(distances, 1 - normalized @ normalized[selected[-1]])
    return candidates[selected], probabilities[candidates[selected]]


def _get_kernel_inputs(
    probe: Teacher | RidgeProbe, features: PageFeatures
) -> tuple[KernelProbe, ConcatenatedEmbeddings]:
    """Return a kernel probe that normalizes as `probe` does, and the embeddings that it takes."""
    if isinstance(probe, Teacher):
        return probe.probe, probe.concatenate_embeddings(features.embeddings)
    embeddings = {"primary": features.get_primary_embeddings()}
    empty = np.empty(0, np.float32)
    kernel_probe = KernelProbe(tuple(embeddings), probe.mean, 1 / probe.std, empty, empty, empty)
    return kernel_probe, ConcatenatedEmbeddings(embeddings)
