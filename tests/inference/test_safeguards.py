"""The statistical guarantees behind the statuses, on simulated data."""

import re

import numpy as np
import pytest

from ticrl import InputError
from ticrl.inference.novelty import NoveltyDetector, choose_max_distance, get_min_sample_count
from ticrl.inference.precision_control import HeldOutPredictions
from ticrl.inference.safeguards import find_blank_pages, has_blank_class


def simulate_predictions(rng, count):
    """Return calibrated predictions, so the precision above a threshold t is (1 + t) / 2."""
    confidences = rng.uniform(0.5, 1, count).round(4)
    return HeldOutPredictions(confidences, rng.random(count) < confidences)


@pytest.mark.parametrize(("count", "min_success_count"), [(200, 10), (2000, 150)])
def test_target_precision_holds_on_new_pages(count, min_success_count):
    rng, precisions = np.random.default_rng(0), []
    for _ in range(200):
        try:
            threshold = simulate_predictions(rng, count).choose_min_confidence(0.9)
        except InputError:
            continue
        precisions.append((1 + threshold) / 2)
    assert len(precisions) >= min_success_count
    assert np.sum(np.array(precisions) < 0.9) <= 0.05 * 200


def test_confident_errors_do_not_hide_a_valid_threshold():
    predictions = HeldOutPredictions(np.linspace(1, 0.5, 1000), np.arange(1000) >= 3)
    assert predictions.choose_min_confidence(0.95) == 0.5


def test_tied_confidences_are_tested_together():
    predictions = HeldOutPredictions(np.ones(400), np.arange(400) < 300)
    with pytest.raises(InputError, match="differ from their labels too often"):
        predictions.choose_min_confidence(0.95)


@pytest.mark.parametrize(("count", "error_period"), [(1, 1000), (58, 1000), (100, 25)])
def test_error_names_a_sufficient_page_count(count, error_period):
    def create_predictions(size):
        return HeldOutPredictions(np.ones(size), np.arange(1, size + 1) % error_period > 0)

    with pytest.raises(InputError, match=f"with {count} validation pages") as error:
        create_predictions(count).choose_min_confidence(0.95)
    required_count = int(re.search(r"needs \D+([\d,]*\d)", str(error.value))[1].replace(",", ""))
    assert create_predictions(required_count).choose_min_confidence(0.95) == 1


@pytest.mark.parametrize("count", [get_min_sample_count(0.02), 114, 640])
def test_false_positive_rate_stays_within_its_limit(count):
    samples = np.random.default_rng(0).exponential(size=(1000, count))
    rates = np.exp([-choose_max_distance(distances, 0.02) for distances in samples])
    assert 0.002 < rates.mean() < 0.02
    assert np.mean(rates > 0.02) < 0.125


def test_detector_separates_another_subspace_despite_duplicate_training_pages():
    rng = np.random.default_rng(0)
    known_basis, novel_basis = rng.normal(size=(2, 8, 64))

    def sample_features(count, basis):
        features = rng.normal(size=(count, 8)) @ basis + 0.1 * rng.normal(size=(count, 64))
        return features.astype(np.float32)

    train_features = sample_features(40, known_basis).repeat(3, 0)
    detector = NoveltyDetector.fit([train_features], sample_features(300, known_basis), 0.02)
    assert np.mean(detector.compute_scores(sample_features(2000, known_basis)) > 1) < 0.02
    assert np.mean(detector.compute_scores(sample_features(200, novel_basis)) > 1) > 0.95
    assert detector.compute_scores(np.full((2, 1), np.nan, np.float32)).tolist() == [0, 0]


def test_cross_validated_threshold_keeps_the_false_positive_rate():
    rng, rates = np.random.default_rng(0), []
    for _ in range(20):
        train, val, known = (rng.normal(size=(n, 200)).astype(np.float32) for n in (120, 5, 500))
        detector = NoveltyDetector.fit([train], val, 0.02, np.arange(120) % 10)
        rates.append(np.mean(detector.compute_scores(known) > 1))
        assert (detector.compute_scores(1.5 * known) > 1).mean() > 0.95
    assert np.mean(rates) < 0.02


def test_neighbors_detect_pages_between_clusters():
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(8, 16))

    def sample_features(means):
        return np.hstack([means + 0.1 * rng.normal(size=means.shape)] * 2).astype(np.float32)

    train, val, known = (sample_features(centers.repeat(40, 0)) for _ in range(3))
    between = sample_features((centers + np.roll(centers, 1, 0)) / 2)
    detector = NoveltyDetector.from_spec(
        NoveltyDetector.fit(np.hsplit(train, 2), val, 0.02).to_spec()
    )
    assert np.mean(detector.compute_scores(known) > 1) <= 0.02
    assert (detector.compute_scores(between) > 1).all()
    assert (NoveltyDetector.fit([train], val, 0.02).compute_scores(between) < 1).mean() > 0.5


@pytest.mark.parametrize("shape", [(224, 224), (384, 384, 3)])
def test_blank_pages_may_have_noise_and_any_background(shape):
    pages = np.stack([np.full(shape, level) for level in (255, 0, 230, 255)])
    pages[2] += np.random.default_rng(0).integers(-6, 7, shape)
    pages[3, 100:104, 60:90] = 0
    assert find_blank_pages(pages.astype(np.uint8)).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("blank_counts", "expected"),
    [
        ([0, 0, 0], False),
        ([5, 0, 0], False),
        ([50, 45, 55], False),
        ([100, 0, 2], True),
        ([30, 0, 1], True),
        ([100, 100, 100], True),
    ],
)
def test_blank_class_is_detected(blank_counts, expected):
    is_blank = (np.arange(100) < np.array(blank_counts)[:, None]).ravel()
    assert has_blank_class(is_blank, np.arange(3).repeat(100)) == expected
