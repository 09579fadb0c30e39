import numpy as np
import pytest

from tests.samples import create_clusters
from ticrl.scoring import kernel_probe
from ticrl.scoring.kernel_probe import KernelProbe, KernelRidge, normalize_embeddings


def test_loo_predictions_equal_refitting_without_the_sample(monkeypatch):
    monkeypatch.setattr(kernel_probe, "_RIDGE_PENALTIES", np.float32([0.3]))
    embeddings, labels = create_clusters(40, std=2)
    targets = np.eye(3)[labels]
    probe, loo_scores = KernelRidge({"a": embeddings}, np.arange(40)).fit_targets(targets)
    normalized = normalize_embeddings(embeddings, probe.mean, probe.scale).astype(np.float64)
    kernel = np.exp(normalized @ normalized.T - 1)
    for index in (0, 17, 39):
        rest = np.delete(np.arange(40), index)
        system = kernel[np.ix_(rest, rest)] + 0.3 * np.eye(39)
        expected = kernel[index, rest] @ np.linalg.solve(system, targets[rest] - probe.bias)
        np.testing.assert_allclose(loo_scores[index], expected + probe.bias, atol=1e-3)


def test_nystrom_approximation_matches_exact_regression():
    embeddings, labels = create_clusters(400, embedding_dim=8, std=1.5)
    held_out, _ = create_clusters(200, embedding_dim=8, std=1.5, seed=1)
    exact, approximate = (
        KernelRidge({"a": embeddings}, landmarks).fit_targets(np.eye(3)[labels])
        for landmarks in (np.arange(400), np.arange(0, 400, 2))
    )
    assert np.abs(exact[1] - approximate[1]).mean() < 0.03
    assert (
        np.abs(exact[0].compute_logits(held_out) - approximate[0].compute_logits(held_out)).mean()
        < 0.03
    )


@pytest.mark.parametrize("distinct_count", [1, 5])
def test_duplicate_embeddings_give_finite_scores(distinct_count):
    embeddings, labels = create_clusters(distinct_count)
    embeddings, labels = np.tile(embeddings, (12, 1)), np.tile(labels, 12)
    ridge = KernelRidge({"a": embeddings}, np.arange(len(labels)))
    probe, loo_scores = ridge.fit_targets(np.eye(3)[labels])
    assert np.isfinite(loo_scores).all()
    assert np.isfinite(probe.compute_principal_components(embeddings, 4)).all()


def test_probe_round_trips_through_arrays():
    embeddings, labels = create_clusters(30)
    blocks = {"a": embeddings[:, :4], "b": embeddings[:, 4:]}
    probe, _ = KernelRidge(blocks, np.arange(30)).fit_targets(np.eye(3)[labels])
    restored = KernelProbe.from_arrays(probe.embedding_names, probe.to_arrays())
    np.testing.assert_array_equal(restored.compute_logits(embeddings).argmax(1), labels)
