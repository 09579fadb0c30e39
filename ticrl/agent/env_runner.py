"""Episode collection: the RLlib EnvRunner, and its exploration noise."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from ticrl.agent.config import ExplorationConfig
from ticrl.models.device import configure_malloc
from ticrl.random_streams import create_rng


class EpisodeRunner(SingleAgentEnvRunner):
    """Runs complete episodes that depend only on the weights and seeds of the request."""

    def run_episodes(
        self, actor_weights: dict[str, Any], seeds: Sequence[int], explore: bool
    ) -> list[SingleAgentEpisode]:
        """Return one episode per seed. `explore` enables the action noise."""
        # Index 0 is the local runner, which may be in a library user's process.
        if self.worker_index:
            configure_malloc()
        runner: Any = self
        runner.module.actor.load_state_dict(convert_to_torch_tensor(actor_weights))
        episodes = []
        for seed in seeds:
            runner.env.unwrapped.envs[0].unwrapped.next_seed = seed
            episodes += self.sample(num_episodes=1, explore=explore)
        # RLlib retains finished episodes until their metrics are collected.
        self.get_metrics()
        return episodes


class OrnsteinUhlenbeckNoise(ConnectorV2):
    """Adds noise to actions. Each episode's process starts at 0 and uses the episode's seed."""

    def __init__(self, config: ExplorationConfig) -> None:
        super().__init__()
        self._config = config

    def __call__(  # type: ignore[override]
        self, *, batch: dict[str, Any], episodes: list[Any], explore: bool | None, **kwargs: Any
    ) -> dict[str, Any]:
        if explore:
            (episode,) = episodes
            actions = batch[Columns.ACTIONS]
            if len(episode) == 0:
                self._rng = create_rng("exploration", episode.get_infos(0)["seed"])
                self._noise = np.zeros(actions.shape)
            self._noise *= 1 - self._config.theta
            self._noise += self._config.sigma * self._rng.standard_normal(actions.shape)
            batch[Columns.ACTIONS] = (actions + actions.new_tensor(self._noise)).clamp(-1, 1)
        return batch
