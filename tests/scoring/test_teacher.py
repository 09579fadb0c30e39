import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tests.samples import create_clusters
from ticrl.data.label_noise import inject_label_noise
from ticrl.scoring import teacher as teacher_module
from ticrl.scoring.teacher import fit_teacher
from ticrl.storage.shards import ShardedArray


def wrap_embeddings(embeddings):
    return {"probe": ShardedArray.from_array(embeddings)}


def fit_noisy_teacher(sample_count, num_classes, rate, kind, seed=0, std=1.3):
    embeddings, true_labels = create_clusters(sample_count, num_classes, 32, std, seed)
    labels = inject_label_noise(true_labels, rate, num_classes, np.random.default_rng(seed), kind)
    return fit_teacher(wrap_embeddings(embeddings), labels, num_classes), labels, true_labels


@pytest.mark.parametrize("kind", ["uniform", "pair"])
def test_flipped_labels_are_estimated_and_corrected(kind):
    teacher, labels, true_labels = fit_noisy_teacher(800, 8, 0.3, kind)
    assert teacher.noise.rate == pytest.approx(0.3, abs=0.05)
    assert teacher.noise.low <= 0.3 <= teacher.noise.high
    wrong_probability = 1 - teacher.posterior[np.arange(800), labels]
    assert roc_auc_score(labels != true_labels, wrong_probability) > 0.95
    assert np.mean(teacher.posterior.argmax(1) == true_labels) > 0.92
    issues = teacher.find_label_issues(labels, list("01234567"))
    assert issues["wrong_probability"].is_monotonic_decreasing
    assert np.mean(issues["suggested_label"].astype(int) == true_labels[issues.index]) > 0.85


@pytest.mark.parametrize("seed", range(6))
def test_small_noisy_dataset_is_never_reported_as_clean(seed):
    teacher, labels, _ = fit_noisy_teacher(156, 3 + seed, 0.3, ("uniform", "pair")[seed % 2], seed)
    assert teacher.noise.rate > 0.15
    assert teacher.noise.high >= 0.27
    assert len(teacher.find_label_issues(labels, list("01234567"))) > 20


def test_clean_labels_are_kept():
    teacher, labels, _ = fit_noisy_teacher(400, 8, 0, "uniform")
    assert teacher.noise.high < 0.04
    assert np.mean(teacher.posterior.argmax(1) == labels) > 0.99


def test_single_wrong_label_is_found():
    teacher, labels, true_labels = fit_noisy_teacher(200, 4, 0.005, "uniform", std=0.7)
    issues = teacher.find_label_issues(labels, list("0123"))
    assert issues.index.tolist() == np.flatnonzero(labels != true_labels).tolist()


def test_rare_class_keeps_its_labels():
    embeddings, labels = create_clusters(400, 4, 32)
    # Its pages are indistinguishable from those of the other classes.
    labels[:4] = 4
    teacher = fit_teacher(wrap_embeddings(embeddings), labels, 5)
    assert teacher.posterior[:4].argmax(1).tolist() == [4] * 4


def test_uninformative_embeddings_give_an_inconclusive_estimate():
    teacher, labels, _ = fit_noisy_teacher(120, 4, 0, "uniform", std=100)
    assert "too few" in teacher.describe_label_noise()
    assert np.mean(teacher.posterior.argmax(1) == labels) > 0.95


def test_subsampled_teacher_corrects_pages_outside_the_subsample(monkeypatch):
    monkeypatch.setattr(teacher_module, "_MAX_FIT_SAMPLES", 600)
    monkeypatch.setattr(teacher_module, "MAX_LANDMARKS", 200)
    teacher, _, true_labels = fit_noisy_teacher(2000, 6, 0.3, "pair")
    assert len(teacher.probe.landmarks) == 200
    assert np.mean(teacher.posterior.argmax(1) == true_labels) > 0.92
    held_out, expected = create_clusters(300, 6, 32, 1.3, seed=5)
    assert np.mean(teacher.predict_proba(wrap_embeddings(held_out)).argmax(1) == expected) > 0.88


@pytest.mark.parametrize("seed", range(10))
def test_posterior_is_a_distribution_on_tiny_datasets(seed):
    rng = np.random.default_rng(seed)
    num_classes = int(rng.integers(2, 7))
    labels = np.append(np.arange(num_classes), rng.integers(num_classes, size=seed))
    embeddings = rng.normal(size=(len(labels), 5)).astype("f2") * (seed > 0)
    teacher = fit_teacher(wrap_embeddings(embeddings), labels, num_classes)
    np.testing.assert_allclose(teacher.posterior.sum(1), 1, atol=1e-4)
    assert np.isfinite(teacher.compute_logits(wrap_embeddings(embeddings))).all()
    assert np.mean(teacher.posterior.argmax(1) == labels) >= 0.75
    assert 0 <= teacher.noise.low <= teacher.noise.rate <= teacher.noise.high < 1
