"""Confidence intervals, paired comparisons of schedules, and the ANOVA of a sweep."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import pandas as pd

# SciPy imports `scipy.stats` on first access, so that a report without statistics starts faster.
import scipy

from ticrl.report.blocks import format_setting

BASELINE_SCHEDULE = "standard"
_CONFIDENCE_LEVEL = 0.95
_SIGNIFICANCE_LEVEL = 0.05
# A numeric setting with more distinct values than this is grouped into quantile bins.
_MAX_DISCRETE_VALUES = 6
_QUANTILE_BIN_COUNT = 3

ComparisonVerdict = Literal["ahead", "behind", "within noise", "noise unknown"]
EffectVerdict = Literal["significant", "not significant", "too few trials"]


def compute_wilson_interval(accuracy: float, sample_count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of an `accuracy` measured on `sample_count` samples."""
    result = scipy.stats.binomtest(round(accuracy * sample_count), sample_count)
    low, high = result.proportion_ci(_CONFIDENCE_LEVEL, method="wilson")
    return float(low), float(high)


@dataclass(frozen=True)
class PairedDifference:
    """The mean of per-seed differences in percentage points, with its 95% Student's t interval."""

    mean: float
    ci_half_width: float
    """NaN with fewer than two seeds."""
    seed_count: int

    @classmethod
    def from_differences(cls, differences: "pd.Series[float]") -> Self:
        """Summarize `differences`, which has one value per seed."""
        seed_count = len(differences)
        half_width = math.nan
        if seed_count > 1:
            _, t_critical = scipy.stats.t.interval(_CONFIDENCE_LEVEL, df=seed_count - 1)
            half_width = t_critical * differences.sem()
        return cls(float(differences.mean()), float(half_width), seed_count)

    @property
    def verdict(self) -> ComparisonVerdict:
        """The sign of the difference, or `within noise` if the interval contains zero."""
        if self.seed_count < 2:
            return "noise unknown"
        if abs(self.mean) <= self.ci_half_width:
            return "within noise"
        return "ahead" if self.mean > 0 else "behind"

    def format_interval(self) -> str:
        """Return text such as `+5.0 ± 2.5`, or only the mean for a single seed."""
        return f"{self.mean:+.1f}" + (f" ± {self.ci_half_width:.1f}" if self.seed_count > 1 else "")

    def __str__(self) -> str:
        prefix = "" if self.seed_count > 1 else "one seed: "
        return f"{self.format_interval()}, {prefix}{self.verdict}"


def compute_paired_differences(results: pd.DataFrame) -> dict[str, PairedDifference]:
    """Compare each schedule in `results.csv` with the baseline, on the seeds that both have."""
    accuracy = results.pivot(index="seed", columns="schedule", values="test_accuracy") * 100
    if BASELINE_SCHEDULE not in accuracy:
        return {}
    differences = {
        schedule: (accuracy[schedule] - accuracy[BASELINE_SCHEDULE]).dropna()
        for schedule in results["schedule"].unique()
        if schedule != BASELINE_SCHEDULE
    }
    return {
        schedule: PairedDifference.from_differences(values)
        for schedule, values in differences.items()
        if len(values)
    }


def summarize_paired_results(results: pd.DataFrame) -> pd.DataFrame:
    """Return one row of text for each schedule in `results.csv`. Accuracies are in percent."""
    differences = compute_paired_differences(results)
    return pd.DataFrame(
        {
            "schedule": schedule,
            "accuracy": f"{runs['test_accuracy'].mean() * 100:.1f}",
            f"against {BASELINE_SCHEDULE} (95%)": str(differences.get(str(schedule), "")),
            "worst class": f"{runs['worst_class_accuracy'].mean() * 100:.1f}",
            "pages used": f"{runs['pages_used'].mean():,.0f}",
            "page views": f"{runs['page_views'].mean():,.0f}",
            "seconds": f"{runs['seconds'].mean():.1f}",
        }
        for schedule, runs in results.groupby("schedule", sort=False)
    )


@dataclass(frozen=True)
class SettingEffect:
    """The one-way ANOVA of the trials' accuracy, grouped by the value of one setting."""

    setting: str
    values: pd.Series
    """The value in each trial: numeric if the setting was binned, otherwise text."""
    best_group: str
    accuracy_range: float
    """The difference between the highest and the lowest group mean."""
    explained_variance: float
    """Epsilon squared: the explained fraction of the variance, corrected for chance."""
    verdict: EffectVerdict


def compute_setting_effects(
    settings: pd.DataFrame, accuracy: "pd.Series[float]"
) -> list[SettingEffect]:
    """Return the effect of each column of `settings` on `accuracy`, the largest first."""
    bonferroni_level = _SIGNIFICANCE_LEVEL / max(1, settings.shape[1])
    effects = [
        _compute_effect(str(setting), values, accuracy, bonferroni_level)
        for setting, values in settings.items()
    ]
    return sorted(effects, key=lambda effect: -effect.explained_variance)


def _compute_effect(
    setting: str, values: pd.Series, accuracy: "pd.Series[float]", significance_level: float
) -> SettingEffect:
    is_continuous = (
        pd.api.types.is_numeric_dtype(values) and values.nunique() > _MAX_DISCRETE_VALUES
    )
    if is_continuous and values.notna().all():
        bins = values.groupby(pd.qcut(values, _QUANTILE_BIN_COUNT, labels=False, duplicates="drop"))
        low, high = (bins.transform(bound).map(format_setting) for bound in ("min", "max"))
        group_names = low + " to " + high
    else:
        group_names = values = values.map(format_setting)
    groups = accuracy.groupby(group_names)
    means = groups.mean()
    df_between, df_within = len(means) - 1, len(accuracy) - len(means)
    explained_variance = 0.0
    verdict: EffectVerdict = "not significant" if df_between and df_within else "too few trials"
    if df_between and df_within and not math.isclose(accuracy.min(), accuracy.max()):
        f_statistic, p_value = scipy.stats.f_oneway(*(group for _, group in groups))
        # This form of epsilon squared is 1 when the groups are constant and F is infinite.
        total_ratio = (df_between * f_statistic + df_within) / (df_between + df_within)
        explained_variance = max(0.0, float(1 - 1 / total_ratio))
        if p_value < significance_level:
            verdict = "significant"
    accuracy_range = means.max() - means.min()
    return SettingEffect(
        setting, values, str(means.idxmax()), accuracy_range, explained_variance, verdict
    )
