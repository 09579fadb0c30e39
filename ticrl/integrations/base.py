"""What the framework adapters share: dataset validation, metric averaging and the round step."""

from collections.abc import Mapping
from statistics import fmean

from torch import Tensor

from ticrl.curriculum.sampler import CurriculumSampler
from ticrl.curriculum.sampler_ranks import get_process_group_ranks
from ticrl.curriculum.soft_target_dataset import SoftTargetDataset
from ticrl.errors import InputError


class RunningMean:
    """Weighted means of named metrics. The sums stay on the device, to avoid a sync per batch."""

    def __init__(self, state: Mapping[str, list[float]] | None = None) -> None:
        self._sums: dict[str, tuple[Tensor | float, float]] = {
            name: (total, weight) for name, (total, weight) in (state or {}).items()
        }

    def add_value(self, name: str, value: Tensor, weight: float = 1) -> None:
        """Add the scalar `value` to the metric `name`."""
        total, total_weight = self._sums.get(name, (0.0, 0.0))
        self._sums[name] = total + value.detach().float() * weight, total_weight + weight

    def compute_means(self) -> dict[str, float]:
        """Return the mean of each metric."""
        return {name: float(total) / weight for name, (total, weight) in self._sums.items()}

    def state_dict(self) -> dict[str, list[float]]:
        """Return `[weighted sum, total weight]` for each metric, as the constructor accepts it."""
        return {name: [float(total), weight] for name, (total, weight) in self._sums.items()}


def validate_dataset(sampler: CurriculumSampler, dataset: object) -> None:
    """Raise `InputError` unless `dataset` is the sampler's, with or without its soft targets."""
    if isinstance(dataset, SoftTargetDataset):
        dataset = dataset.dataset
    # A shuffled copy has the same length, so only an identity check detects it.
    if dataset is not sampler.dataset:
        raise InputError(
            "The training dataset is not sampler.dataset, so scores could be assigned to the wrong "
            "rows. Create the sampler after any split, shuffle or map."
        )


def step_sampler(sampler: CurriculumSampler, metrics: Mapping[str, float]) -> None:
    """Call `sampler.step` with the mean of `metrics` over the ranks. All ranks must call this."""
    rank_metrics = get_process_group_ranks().gather(dict(metrics))
    sampler.step(**{name: fmean(values[name] for values in rank_metrics) for name in metrics})
