"""A fake trainer whose optimal threshold is known."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from ticrl.agent.config import RewardConfig
from ticrl.agent.env import EnvConfig
from ticrl.curriculum.base import DifficultyRanking, TrainingProgress
from ticrl.curriculum.state import PolicyConfig, RoundMetrics
from ticrl.training.trainer import DivergedError

ROUND_COUNT = 12
INITIAL_THRESHOLD = 0.5
_PAGE_COUNT = 10


@dataclass
class FakeEpisodeFactory:
    optimal_threshold: float = 0.7
    should_diverge: Callable[[int, float], bool] = lambda seed, threshold: False
    """Called with the seed and the threshold of round index 3."""

    def __call__(self, seed):
        ranking = DifficultyRanking(np.linspace(0.1, 1, _PAGE_COUNT), np.zeros(_PAGE_COUNT, int))
        return FakeTrainer(self, seed), ranking


class FakeTrainer:
    """Each round adds accuracy, in proportion to 1 - |threshold - optimal_threshold|."""

    def __init__(self, factory, seed):
        self._factory, self._seed = factory, seed
        self._accuracy, self._round_index = 0.0, 0
        self.budget = SimpleNamespace(round_count=ROUND_COUNT)
        self.view_counts = np.ones(_PAGE_COUNT)

    @property
    def finished(self):
        return self._round_index == ROUND_COUNT

    def get_progress(self):
        losses = np.ones(_PAGE_COUNT, np.float32)
        return TrainingProgress(self._round_index, self._round_index / ROUND_COUNT, losses)

    def train_round(self, plan):
        if self._round_index == 3 and self._factory.should_diverge(self._seed, plan.threshold):
            raise DivergedError
        self._accuracy += (1 - abs(plan.threshold - self._factory.optimal_threshold)) / ROUND_COUNT
        self._round_index += 1
        return RoundMetrics(1.0, 1.0, 0.5, self._accuracy)

    def evaluate_val_split(self):
        return 1.0, self._accuracy


def create_toy_config(**factory_arguments):
    policy_config = PolicyConfig(start=INITIAL_THRESHOLD, max_step=0.1)
    return EnvConfig(FakeEpisodeFactory(**factory_arguments), policy_config, RewardConfig())
