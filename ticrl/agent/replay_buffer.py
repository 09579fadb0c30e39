"""The replay buffer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

Transitions = dict[str, NDArray[np.float32]]


class ReplayBuffer:
    """The last `capacity` transitions, as columns. Unlike RLlib's, it is saved without pickle."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.columns: Transitions = {}

    def __len__(self) -> int:
        return len(self.columns.get(Columns.REWARDS, ()))

    def add_episode(self, episode: SingleAgentEpisode) -> None:
        """Append the transitions of `episode`, and evict the oldest ones beyond the capacity."""
        observations = np.asarray(episode.get_observations())
        terminateds = np.zeros(len(episode))
        # The last transition of a truncated episode is still bootstrapped.
        terminateds[-1] = episode.is_terminated
        new_columns: dict[str, Any] = {
            Columns.OBS: observations[:-1],
            Columns.NEXT_OBS: observations[1:],
            Columns.ACTIONS: episode.get_actions(),
            Columns.REWARDS: episode.get_rewards(),
            Columns.TERMINATEDS: terminateds,
        }
        for name, values in new_columns.items():
            parts = [self.columns[name], values] if name in self.columns else [values]
            self.columns[name] = np.concatenate(parts, dtype=np.float32)[-self._capacity :]

    def sample_batch(self, batch_size: int, rng: np.random.Generator) -> Transitions:
        """Sample transitions uniformly, with replacement."""
        indices = rng.integers(len(self), size=batch_size)
        return {name: values[indices] for name, values in self.columns.items()}
