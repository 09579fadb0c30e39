from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity

import ticrl
from tests.samples import create_clusters, create_page_features
from ticrl.data.label_noise import inject_label_noise
from ticrl.scoring.config import FEATURE_NAMES, SIMILARITY_EMBEDDING, ScorerConfig
from ticrl.scoring.difficulty import (
    compute_class_similarity,
    compute_components,
    compute_inclusion_thresholds,
    rank_within_classes,
)

RVL_CDIP = Path(__file__).parents[3] / "shared/data/rvl-cdip-4k"


def test_paper_difficulty_is_mean_of_two_percentile_ranks():
    embeddings, labels = create_clusters()
    config = ScorerConfig(name="paper")
    components = compute_components(create_page_features(embeddings), labels, 3, config, seed=7)

    features = components.table[list(FEATURE_NAMES)].to_numpy()
    scaled = (features - features.min(0)) / np.ptp(features, axis=0)
    scaled[:, 3:] = 1 - scaled[:, 3:]
    weighted_sum = scaled @ np.random.default_rng(7).dirichlet(np.ones(5))
    expected = (rankdata(weighted_sum) + rankdata(components.table["loss"])) / 2 / len(labels)
    np.testing.assert_allclose(components.compute_difficulty(config, seed=7), expected)
    # The untrained head is near chance level, although these classes are separable.
    assert components.table["loss"].mean() > 0.8 * np.log(3)


def test_similarity_is_cosine_to_class_mean():
    embeddings, labels = create_clusters()
    means = np.array([embeddings[labels == label].mean(0) for label in range(3)])
    expected = cosine_similarity(embeddings, means)[np.arange(len(labels)), labels]
    np.testing.assert_allclose(compute_class_similarity(embeddings, labels, 3), expected, atol=1e-5)


def test_similarity_embedding_changes_only_the_similarity_column():
    embeddings, labels = create_clusters()
    features = create_page_features(embeddings)
    extended = replace(
        features, embeddings=features.embeddings | {SIMILARITY_EMBEDDING: embeddings**2}
    )
    before, after = (
        compute_components(each, labels, 3, ScorerConfig(name="paper"), seed=0).table
        for each in (features, extended)
    )
    assert [name for name in before if not before[name].equals(after[name])] == ["similarity"]


def test_excluded_feature_has_no_effect():
    embeddings, labels = create_clusters()
    without_canny, with_canny = ScorerConfig(mix=0, without="canny"), ScorerConfig(mix=0)
    components = compute_components(create_page_features(embeddings), labels, 3, with_canny, seed=0)
    before_without = components.compute_difficulty(without_canny, 0)
    before_with = components.compute_difficulty(with_canny, 0)
    components.table["canny"] = components.table["canny"].to_numpy()[::-1]
    np.testing.assert_array_equal(components.compute_difficulty(without_canny, 0), before_without)
    assert (components.compute_difficulty(with_canny, 0) != before_with).any()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), min_size=1, max_size=60),
    st.floats(0.001, 1),
)
def test_threshold_selects_easiest_fraction_of_every_class(samples, threshold):
    labels, values = np.array(samples).T
    selected = rank_within_classes(values.astype(float), labels) <= threshold
    for label in np.unique(labels):
        in_class = labels == label
        assert abs(selected[in_class].sum() - threshold * in_class.sum()) < 1 + 1e-9
        max_selected = values[in_class & selected].max(initial=0)
        assert max_selected <= values[in_class & ~selected].min(initial=5)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=60).map(np.array), st.integers(0, 99))
def test_inclusion_thresholds_are_uniform_and_preserve_order_within_classes(labels, seed):
    values, losses = np.random.default_rng(seed).random((2, len(labels)))
    difficulty = rank_within_classes(values, labels)
    thresholds = compute_inclusion_thresholds(difficulty, losses + labels, labels)
    assert np.sort(thresholds) == pytest.approx(np.arange(1, len(labels) + 1) / len(labels))
    for in_class in labels == np.unique(labels)[:, None]:
        assert (thresholds[in_class].argsort() == values[in_class].argsort()).all()


def test_rare_class_keeps_correct_labels_and_drops_the_incorrect_majority():
    embeddings, true_labels = create_clusters(1500)
    mask = (true_labels < 2) | (np.arange(1500) < 240)
    embeddings, true_labels = embeddings[mask], true_labels[mask]
    labels = inject_label_noise(true_labels, 0.25, 3, np.random.default_rng(0))
    components = compute_components(create_page_features(embeddings), labels, 3, ScorerConfig(), 0)
    selected_equal, selected_by_loss = (
        components.compute_inclusion_thresholds(ScorerConfig(class_shares=mode), 0)[labels == 2]
        <= 0.7
        for mode in ("equal", "by-doubt")
    )
    is_correct = true_labels[labels == 2] == 2
    assert selected_by_loss[~is_correct].sum() < selected_equal[~is_correct].sum() / 3
    assert selected_by_loss[is_correct].mean() > 0.9


@pytest.mark.slow
@pytest.mark.skipif(not RVL_CDIP.exists(), reason="requires RVL-CDIP pages next to the checkout")
def test_difficulty_detects_flipped_labels_in_rvl_cdip(ray_cluster, tmp_path):
    scores = ticrl.score(RVL_CDIP, tmp_path, label_noise=0.2, quality="fast")
    train = scores.query("split == 'train'")
    assert roc_auc_score(train["label"] != train["original_label"], train["difficulty"]) >= 0.9
