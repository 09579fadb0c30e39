import numpy as np
import pytest
import torch

from ticrl.inference.gate import Gate


def fit_gate(features):
    return Gate.fit(np.ones(len(features)), np.zeros(len(features), bool), features)


@pytest.mark.parametrize(("sample_count", "feature_dim"), [(20, 64), (90, 8)])
def test_distance_threshold_equals_largest_leave_one_out_distance(sample_count, feature_dim):
    features = np.random.default_rng(0).normal(size=(sample_count, feature_dim))
    ridge = 0.1 * features.var(0).mean() * sample_count
    distances = []
    for index, sample in enumerate(features):
        others = np.delete(features, index, axis=0)
        scatter = np.cov(others.T) * (len(others) - 1) + ridge * np.eye(feature_dim)
        offset = sample - others.mean(0)
        distances.append(ridge * offset @ np.linalg.solve(scatter, offset))
    assert fit_gate(features).max_distance == pytest.approx(max(distances))


@pytest.mark.parametrize(("sample_count", "max_false_positive_rate"), [(20, 0.2), (500, 0.03)])
def test_confident_page_is_gated_only_if_its_features_are_novel(
    sample_count, max_false_positive_rate
):
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(8, 128))
    gate = fit_gate(rng.normal(size=(sample_count, 8)) @ basis)
    known, novel = (
        gate.select_pages(torch.ones(1000), torch.tensor(rng.normal(size=(1000, 8)) @ axes).float())
        for axes in (basis, rng.normal(size=basis.shape))
    )
    assert known.float().mean() < max_false_positive_rate
    assert novel.float().mean() > 0.9


@pytest.mark.parametrize("seed", range(5))
def test_confidence_threshold_is_lowest_with_half_a_percent_of_disagreement(seed):
    rng = np.random.default_rng(seed)
    confidences = rng.permutation(1000) / 1000
    disagrees = rng.random(1000) > confidences
    threshold = Gate.fit(confidences, disagrees, rng.normal(size=(1000, 2))).min_confidence
    assert disagrees[confidences >= threshold].sum() == 5
    assert disagrees[confidences >= threshold - 0.001].sum() == 6


@pytest.mark.parametrize(("sample_count", "expected"), [(1, 0.995), (20, 0.9), (200, 0)])
def test_confidence_threshold_is_conservative_with_few_pages(sample_count, expected):
    assert fit_gate(np.zeros((sample_count, 4))).min_confidence == pytest.approx(expected)
