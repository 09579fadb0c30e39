import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from tests.samples import create_clusters
from ticrl.data.label_noise import inject_label_noise
from ticrl.scoring import feature_cache, linear_probe
from ticrl.scoring.linear_probe import fit_probe


def test_loo_logits_equal_explicit_leave_one_out_fits(monkeypatch):
    embeddings, labels = create_clusters(60, 3, 16, 2)
    monkeypatch.setattr(linear_probe, "_RIDGE_PENALTIES", np.array([0.5], "f4"))
    monkeypatch.setattr(linear_probe, "fit_calibration", lambda *_: (1.0, 0.0))
    monkeypatch.setattr(feature_cache, "_ROWS_PER_CHUNK", 17)

    probe = fit_probe(embeddings, labels, 3)

    inputs = (embeddings - embeddings.mean(0)) / embeddings.std(0)
    ridge, targets = Ridge(alpha=0.5 * 16), np.eye(3)[labels]
    expected_loo_logits = cross_val_predict(ridge, inputs, targets, cv=LeaveOneOut())
    np.testing.assert_allclose(probe.loo_logits, expected_loo_logits, atol=1e-4)
    expected_logits = ridge.fit(inputs, targets).predict(inputs)
    np.testing.assert_allclose(probe.compute_logits(embeddings), expected_logits, atol=1e-4)


@pytest.mark.parametrize("noise_rate", [0.0, 0.1, 0.3])
def test_probe_estimates_noise_rate_and_finds_label_issues(noise_rate):
    embeddings, true_labels = create_clusters(1500, 5, 16, 1.2)
    labels = inject_label_noise(true_labels, noise_rate, 5, np.random.default_rng(0))
    probe = fit_probe(embeddings, labels, 5)
    issues = probe.find_label_issues(labels, list("01234"))

    assert (labels != true_labels).sum() == noise_rate * 1500
    assert probe.label_noise == pytest.approx(noise_rate, abs=0.03)
    corrected_count = (issues["suggested_label"].astype(int) == true_labels[issues.index]).sum()
    assert corrected_count >= 0.85 * noise_rate * 1500
    assert len(issues) <= (noise_rate + 0.05) * 1500


def test_uninformative_embeddings_give_low_noise_estimate():
    embeddings = np.random.default_rng(0).normal(size=(600, 16)).astype("f4")
    assert fit_probe(embeddings, np.arange(600) % 4, 4).label_noise <= 0.05


def test_identical_embeddings_give_finite_logits():
    assert np.isfinite(fit_probe(np.ones((6, 8), "f4"), np.arange(6) % 2, 2).loo_logits).all()


def test_rare_class_is_not_flagged_for_its_frequency():
    embeddings, labels = create_clusters(4000, 4, 16, 2)
    mask = (labels < 3) | (np.arange(4000) < 80)
    embeddings, labels = embeddings[mask], labels[mask]
    issues = fit_probe(embeddings, labels, 4).find_label_issues(labels, list("0123"))
    assert (labels[issues.index] == 3).sum() <= 4
