import numpy as np
import pytest

from tests.samples import create_clusters, create_page_features
from ticrl.scoring import teacher as teacher_module
from ticrl.scoring.config import ScorerConfig
from ticrl.scoring.difficulty import compute_components
from ticrl.scoring.linear_probe import fit_probe
from ticrl.scoring.review_ranking import estimate_exclusion_probability, select_pages_to_label
from ticrl.scoring.teacher import fit_teacher
from ticrl.scoring.trusted_labels import TrustedLabels

EMBEDDINGS, CLUSTERS = create_clusters(240, 4, 32, std=0.7)
FEATURES = create_page_features(EMBEDDINGS)
# Cluster 3 belongs to class 1, but all of its pages have the label 0.
GIVEN_LABELS, TRUE_LABELS = (
    np.where(CLUSTERS == 3, 0, CLUSTERS),
    np.where(CLUSTERS == 3, 1, CLUSTERS),
)


def fit_reviewed_teacher(review_count):
    mask = np.arange(len(CLUSTERS)) < review_count
    labels = np.where(mask, TRUE_LABELS, GIVEN_LABELS)
    return fit_teacher(FEATURES.embeddings, labels, 3, TrustedLabels(mask, GIVEN_LABELS)), labels


@pytest.mark.parametrize("max_fit_samples", [240, 160])
def test_reviews_correct_a_consistent_error(monkeypatch, max_fit_samples):
    monkeypatch.setattr(teacher_module, "_MAX_FIT_SAMPLES", max_fit_samples)
    teacher, labels = fit_reviewed_teacher(32)
    np.testing.assert_array_equal(teacher.posterior[:32], np.eye(3)[TRUE_LABELS[:32]])
    assert np.mean(teacher.posterior.argmax(1) == TRUE_LABELS) > 0.97
    assert teacher.noise.low <= teacher.noise.rate <= teacher.noise.high
    assert teacher.noise.rate == pytest.approx(np.mean(labels != TRUE_LABELS), abs=0.08)
    issues = teacher.find_label_issues(labels, list("012"))
    assert len(issues) > 45
    assert np.mean(CLUSTERS[issues.index] == 3) > 0.95
    new_pages = create_page_features(create_clusters(240, 4, 32, std=0.7, seed=1)[0])
    assert np.mean(teacher.predict_proba(new_pages.embeddings).argmax(1) == TRUE_LABELS) > 0.95


def test_teacher_without_reviews_is_unchanged_and_misses_the_error():
    expected = fit_teacher(FEATURES.embeddings, GIVEN_LABELS, 3)
    np.testing.assert_array_equal(fit_reviewed_teacher(0)[0].posterior, expected.posterior)
    assert expected.find_label_issues(GIVEN_LABELS, list("012")).empty


@pytest.mark.parametrize("seed", range(5))
def test_trusted_labels_are_certain_on_tiny_datasets(seed):
    rng = np.random.default_rng(seed)
    labels = np.append(np.arange(3), rng.integers(3, size=3 * seed))
    mask = (rng.random(len(labels)) < 0.3 * seed) | (labels == 0)
    original_labels = np.where(mask, rng.integers(-1, 3, len(labels)), labels)
    features = create_page_features(rng.normal(size=(len(labels), 5)).astype("f2") * (seed > 0))
    teacher = fit_teacher(features.embeddings, labels, 3, TrustedLabels(mask, original_labels))
    np.testing.assert_allclose(teacher.posterior.sum(1), 1, atol=1e-4)
    assert not teacher.compute_wrong_probability(labels)[mask].any()
    assert (
        0
        <= teacher.noise.low
        <= teacher.noise.rate
        <= teacher.noise.high
        <= round(np.mean(~mask), 3)
    )


def test_pages_like_the_excluded_ones_rank_first():
    is_reviewed = np.arange(len(CLUSTERS)) < 16
    probability = estimate_exclusion_probability(
        fit_probe(EMBEDDINGS, GIVEN_LABELS, 3),
        FEATURES,
        GIVEN_LABELS,
        is_reviewed,
        is_reviewed & (CLUSTERS == 3),
    )
    assert probability[CLUSTERS == 3].min() > probability[CLUSTERS != 3].max()


def test_pages_to_label_are_uncertain_and_distinct():
    centroids = np.array([EMBEDDINGS[index == CLUSTERS].mean(axis=0) for index in range(3)])
    between = (centroids + np.roll(centroids, 1, axis=0)) / 2
    pool = create_page_features(np.vstack([EMBEDDINGS[:40], np.repeat(between, 4, axis=0)]))
    rows, probabilities = select_pages_to_label(
        fit_teacher(FEATURES.embeddings, CLUSTERS, 4), pool, 3
    )
    assert sorted((rows - 40) // 4) == [0, 1, 2]
    assert probabilities.shape == (3, 4)


@pytest.mark.parametrize("name", ["probe", "paper"])
def test_trusted_pages_are_included_by_half_of_the_threshold(name):
    config, mask = ScorerConfig(name=name), np.arange(len(CLUSTERS)) < 40
    baseline, thresholds = (
        compute_components(FEATURES, CLUSTERS, 4, config, 0, trusted).compute_inclusion_thresholds(
            config, 0
        )
        for trusted in (None, TrustedLabels(mask, CLUSTERS))
    )
    assert baseline[mask].max() > 0.7
    np.testing.assert_array_equal(thresholds[mask], np.minimum(baseline[mask], 0.5))
    np.testing.assert_array_equal(thresholds[~mask], baseline[~mask])
