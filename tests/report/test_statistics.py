import numpy as np
import pandas as pd
import pytest
from scipy.stats import f_oneway

from ticrl.report.statistics import (
    PairedDifference,
    compute_setting_effects,
    compute_wilson_interval,
)


# The examples of Newcombe (1998), "Two-sided confidence intervals for the single proportion".
@pytest.mark.parametrize(
    ("correct_count", "sample_count", "expected"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_wilson_interval_matches_published_values(correct_count, sample_count, expected):
    actual = compute_wilson_interval(correct_count / sample_count, sample_count)
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ([1.0, 2, 3, 4, 5], "+3.0 ± 2.0, ahead"),
        ([-1.0, 0, 1, 2, 3], "+1.0 ± 2.0, within noise"),
        ([-2.0, -2], "-2.0 ± 0.0, behind"),
        ([4.0], "+4.0, one seed: noise unknown"),
    ],
)
def test_paired_verdict_depends_on_whether_the_interval_contains_zero(differences, expected):
    assert str(PairedDifference.from_differences(pd.Series(differences))) == expected


def test_significance_level_is_divided_by_the_setting_count():
    accuracy = pd.Series([0.60, 0.61, 0.62, 0.63, 0.64, 0.65])
    assert 0.05 / 3 < f_oneway(accuracy[:3], accuracy[3:]).pvalue < 0.05 / 2
    settings = pd.DataFrame({"x": list("aaabbb"), "y": list("abbbba"), "z": list("ababab")})
    assert compute_setting_effects(settings[["x", "y"]], accuracy)[0].verdict == "significant"
    assert compute_setting_effects(settings, accuracy)[0].verdict == "not significant"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("accuracy", "expected"),
    [([0.1, 0.3, 0.5, 0.7], 0.7), ([0.5, 0.5, 0.7, 0.7], 1), ([0.5, 0.7, 0.5, 0.7], 0)],
)
def test_explained_variance_is_epsilon_squared(accuracy, expected):
    (effect,) = compute_setting_effects(pd.DataFrame({"x": list("aabb")}), pd.Series(accuracy))
    assert effect.explained_variance == pytest.approx(expected)


def test_non_monotonic_effect_is_detected():
    values = pd.Series(np.linspace(0, 1, 21))
    (effect,) = compute_setting_effects(values.to_frame("sigma"), 0.8 - (values - 0.5).abs() / 10)
    assert (effect.verdict, effect.best_group) == ("significant", "0.35 to 0.65")


def test_singleton_groups_and_constant_accuracy_are_not_significant():
    settings = pd.DataFrame({"unique": list("abcd"), "repeated": list("aabb")})
    effects = compute_setting_effects(settings, pd.Series([0.7] * 4))
    assert [effect.verdict for effect in effects] == ["too few trials", "not significant"]
