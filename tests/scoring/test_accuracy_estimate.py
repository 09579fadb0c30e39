import numpy as np
import pytest
from scipy.special import softmax

from ticrl.data.label_noise import inject_label_noise
from ticrl.scoring.accuracy_estimate import estimate_true_accuracy

SAMPLE_COUNT, NUM_CLASSES = 640, 16
UNTRUSTED = np.zeros(SAMPLE_COUNT, bool)


def simulate_model(seed, noise, kind="uniform"):
    """Return probabilities that are about 79% accurate, their true accuracy, and noisy labels."""
    rng = np.random.default_rng(seed)
    classes = rng.integers(NUM_CLASSES, size=SAMPLE_COUNT)
    scores = 2.7 * np.eye(NUM_CLASSES)[classes] + rng.normal(size=(SAMPLE_COUNT, NUM_CLASSES))
    labels = inject_label_noise(classes, noise, NUM_CLASSES, rng, kind)
    return softmax(2.7 * scores, axis=1), np.mean(scores.argmax(1) == classes), labels


@pytest.mark.parametrize("kind", ["uniform", "pair"])
@pytest.mark.parametrize("seed", range(2))
def test_estimate_recovers_the_accuracy_before_the_flips(seed, kind):
    probabilities, true_accuracy, labels = simulate_model(seed, 0.13, kind)
    estimate = estimate_true_accuracy(probabilities, labels, UNTRUSTED)
    assert np.mean(probabilities.argmax(1) == labels) < true_accuracy - 0.08
    assert estimate.accuracy == pytest.approx(true_accuracy, abs=0.02)
    assert estimate.low < true_accuracy < estimate.high
    assert estimate.noise.low < 0.13 < estimate.noise.high


@pytest.mark.parametrize("seed", range(4))
def test_clean_labels_have_no_estimate(seed):
    probabilities, _, labels = simulate_model(seed, 0)
    assert estimate_true_accuracy(probabilities, labels, UNTRUSTED) is None


def test_trusted_labels_single_class_and_failing_model_have_no_estimate():
    probabilities, _, labels = simulate_model(0, 0.13)
    assert estimate_true_accuracy(probabilities, labels, ~UNTRUSTED) is None
    assert estimate_true_accuracy(probabilities, 0 * labels, UNTRUSTED) is None
    assert estimate_true_accuracy(probabilities[::-1], labels, UNTRUSTED) is None


@pytest.mark.parametrize("uniform_rate", [0.025, 0.4])
def test_noise_models_that_disagree_give_no_estimate(monkeypatch, uniform_rate):
    probabilities, _, labels = simulate_model(0, 0.13)
    target = "ticrl.scoring.accuracy_estimate.fit_calibration"
    monkeypatch.setattr(target, lambda *_: (1.0, uniform_rate))
    assert estimate_true_accuracy(probabilities, labels, UNTRUSTED) is None
