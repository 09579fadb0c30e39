"""Train an agent one iteration at a time, and select the best actor."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from ray.rllib.core import (
    COMPONENT_LEARNER,
    COMPONENT_LEARNER_GROUP,
    COMPONENT_METRICS_LOGGER,
    COMPONENT_OPTIMIZER,
    COMPONENT_RL_MODULE,
)

from ticrl.agent.config import AgentConfig, ExplorationConfig
from ticrl.agent.ddpg import RESULTS_KEY, DDPGConfig
from ticrl.agent.env import EnvConfig
from ticrl.runtime.resources import WorkerPoolSpec

ActorWeights = dict[str, Any]

# Q has converged when its range within the window is at most this fraction of its total range.
_Q_TOLERANCE = 0.1
_Q_WINDOW_SIZE = 3


class AgentTrainer:
    """Runs `DDPG`, and records the metrics and actor of each iteration. Call `close` at the end."""

    def __init__(
        self,
        env_config: EnvConfig,
        config: AgentConfig,
        noise: ExplorationConfig,
        seed: int,
        pool: WorkerPoolSpec | None,
    ) -> None:
        self._config = config
        ddpg_config = DDPGConfig().configure_curriculum(env_config, config, noise, seed, pool)
        self.algorithm: Any = ddpg_config.build_algo(use_copy=False)
        self._history_rows: list[dict[str, float]] = []
        # After restoring an older checkpoint, RLlib's module still has the newer weights.
        self._actors: list[ActorWeights] = []

    @property
    def iteration(self) -> int:
        return len(self._history_rows)

    @property
    def episode_count(self) -> int:
        return int(self.algorithm.episode_count)

    @property
    def finished(self) -> bool:
        return self.iteration >= self._config.iteration_count

    @property
    def is_candidate_iteration(self) -> bool:
        """Whether the current actor is one of `config.candidates`. The last one always is."""
        interval = math.ceil(self._config.iteration_count / self._config.candidates)
        return (self._config.iteration_count - self.iteration) % interval == 0

    def step(self) -> None:
        """Run one iteration, and evaluate its actor if it is a candidate."""
        thread_count = torch.get_num_threads()
        # The networks are so small that additional threads only add overhead.
        torch.set_num_threads(1)
        try:
            row = {"iteration": self.iteration + 1, **self.algorithm.train()[RESULTS_KEY]}
        finally:
            torch.set_num_threads(thread_count)
        actor = self.algorithm.get_actor_weights()
        self._history_rows.append(row)
        self._actors.append(actor)
        if self.is_candidate_iteration and self._config.selection == "validation":
            row |= self._evaluate_actor(actor)

    def get_history(self) -> pd.DataFrame:
        """Return one row per iteration. The column `chosen` marks the best actor."""
        history = pd.DataFrame(self._history_rows)
        if self._config.selection == "last":
            best_index = len(history) - 1
        elif "val_accuracy" in history:
            best_index = select_by_val_accuracy(history)
        else:
            # Also the fallback of `validation`, until its first candidate has been evaluated.
            best_index = select_by_actor_loss(history)
        return history.assign(chosen=history.index == best_index)

    def get_best_actor(self) -> ActorWeights:
        """Return the weights of the actor that `config.selection` selects."""
        return self._actors[int(self.get_history()["chosen"].argmax())]

    def get_best_score(self) -> float:
        """Return the best actor's validation accuracy, evaluating it if `step` did not."""
        if self._config.selection == "validation":
            return float(self.get_history()["val_accuracy"].max())
        return self._evaluate_actor(self.get_best_actor())["val_accuracy"]

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint. It has no RNG state, since episodes and iterations are seeded."""
        learner = f"{COMPONENT_LEARNER_GROUP}/{COMPONENT_LEARNER}"
        components = [f"{learner}/{name}" for name in (COMPONENT_RL_MODULE, COMPONENT_OPTIMIZER)]
        state = self.algorithm.get_state(components=components)
        del state[COMPONENT_METRICS_LOGGER]
        return {"algorithm": state, "rows": list(self._history_rows), "actors": list(self._actors)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.algorithm.set_state(state["algorithm"])
        self._history_rows, self._actors = list(state["rows"]), list(state["actors"])

    def close(self) -> None:
        self.algorithm.stop()

    def _evaluate_actor(self, actor: ActorWeights) -> dict[str, float]:
        """Return the mean final accuracy and threshold without exploration. Divergence scores 0."""
        # The same seeds for every candidate, disjoint from those of the training episodes.
        seeds = range(self._config.validation_cycles * len(self._config.label_noises))
        episodes = self.algorithm.run_episodes(seeds, explore=False, actor_weights=actor)
        final_infos = [episode.get_infos(-1) for episode in episodes]
        return {
            name: float(np.mean([info.get(name, 0.0) for info in final_infos]))
            for name in ("val_accuracy", "threshold")
        }


def select_by_val_accuracy(history: pd.DataFrame) -> int:
    """Return the index of the row with the highest `val_accuracy`. Ties go to the later row."""
    return len(history) - 1 - int(np.nanargmax(history["val_accuracy"].to_numpy()[::-1]))


def select_by_actor_loss(history: pd.DataFrame) -> int:
    """Return the index of the lowest `actor_loss` among rows where Q converged: the paper's rule.

    If Q never converged, only the rows with the smallest range of Q are considered.
    """
    window = history["q"].rolling(min(_Q_WINDOW_SIZE, len(history)))
    q_range = window.max() - window.min()
    tolerance = max(_Q_TOLERANCE * float(np.ptp(history["q"])), q_range.min())
    return int(np.nanargmin(history["actor_loss"].where(q_range <= tolerance)))
