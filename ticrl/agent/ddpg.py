"""DDPG as an RLlib algorithm. An iteration runs complete episodes in parallel, then the updates."""

import logging
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from ticrl.agent.config import AgentConfig, ExplorationConfig
from ticrl.agent.env import FIRST_TRAINING_SEED, CurriculumEnv, EnvConfig
from ticrl.agent.env_runner import EpisodeRunner, OrnsteinUhlenbeckNoise
from ticrl.agent.learner import METRIC_NAMES, TARGET_NOISE, ActorCritic, DDPGLearner
from ticrl.agent.replay_buffer import ReplayBuffer
from ticrl.errors import InputError
from ticrl.random_streams import create_rng
from ticrl.runtime.resources import WorkerPoolSpec
from ticrl.runtime.session import require_ray

RESULTS_KEY = "ddpg"
"""The key of an iteration's metrics in the result of `DDPG.train`."""


class DDPGConfig(AlgorithmConfig):
    """The RLlib config of `DDPG`. Call `configure_curriculum` before `build_algo`."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class or DDPG)
        self.agent = AgentConfig()
        self.noise = ExplorationConfig()
        # RLlib's own `seed` would reseed the global RNGs of the calling process.
        self.run_seed = 0
        self.env_runners(env_runner_cls=EpisodeRunner, batch_mode="complete_episodes")
        # By default RLlib suppresses a runner's exception and restarts it up to 1,000 times.
        self.restart_failed_env_runners = False
        self.log_sys_usage = False
        self.log_level = logging.getLevelName(logging.getLogger("ray").getEffectiveLevel())
        # Avoids a NaN check of every gradient. The replay buffer contains only finite values.
        self.torch_skip_nan_gradients = True
        self._dont_auto_sync_env_runner_states = True

    def configure_curriculum(
        self,
        env_config: EnvConfig,
        agent: AgentConfig,
        noise: ExplorationConfig,
        seed: int,
        pool: WorkerPoolSpec | None,
    ) -> Self:
        """Set the environment and hyperparameters. Without `pool`, episodes run in this process."""
        self.agent, self.noise, self.run_seed = agent, noise, seed
        observation_space, action_space = env_config.create_spaces()
        self.environment(
            CurriculumEnv,
            env_config={"config": env_config},
            observation_space=observation_space,
            action_space=action_space,
        )
        self.env_runners(
            num_env_runners=pool.workers if pool else 0,
            num_cpus_per_env_runner=pool.cpus if pool else 1,  # type: ignore[arg-type]
            num_gpus_per_env_runner=pool.gpus if pool else 0,
        )
        return self

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        model_config = {
            "hidden_size": self.agent.hidden,
            "policy_config": self.env_config["config"].policy_config,
            "seed": self.run_seed,
        }
        return RLModuleSpec(module_class=ActorCritic, model_config=model_config)

    def get_default_learner_class(self) -> type[DDPGLearner]:
        return DDPGLearner

    def build_module_to_env_connector(self, env: Any = None, spaces: Any = None) -> Any:
        pipeline: Any = super().build_module_to_env_connector(env, spaces)
        # Prepended, so that the replay buffer stores the noisy action in [-1, 1], before scaling.
        pipeline.prepend(OrnsteinUhlenbeckNoise(self.noise))
        return pipeline


class DDPG(Algorithm):
    """Deterministic for a seed and any number of runners. Its state includes the replay buffer."""

    config: Any
    env_runner_group: Any
    learner_group: Any
    metrics: Any

    @classmethod
    def get_default_config(cls) -> DDPGConfig:
        return DDPGConfig()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_ray()
        super().__init__(*args, **kwargs)

    def setup(self, config: Any) -> None:
        super().setup(config)
        self.replay_buffer = ReplayBuffer(self.config.agent.replay_size)
        self.episode_count = 0

    def training_step(self) -> None:
        agent: AgentConfig = self.config.agent
        new_count = min(agent.episodes_per_iteration, max(1, agent.cycles - self.episode_count))
        first_seed = (self.config.run_seed + 1) * FIRST_TRAINING_SEED + self.episode_count
        episodes = self.run_episodes(range(first_seed, first_seed + new_count), explore=True)
        valid_episodes = [
            episode for episode in episodes if "diverged" not in episode.get_infos(-1)
        ]
        for episode in valid_episodes:
            self.replay_buffer.add_episode(episode)
        self.episode_count += new_count
        if not self.replay_buffer:
            raise InputError(
                f"The learner diverged in all {self.episode_count} episodes or their baselines. "
                "Lower learner.learning_rate."
            )

        rng = create_rng("replay", first_seed)
        update_count = max(1, round(agent.updates_per_round * sum(map(len, valid_episodes))))
        mean_metrics = np.mean([self._run_update(rng) for _ in range(update_count)], axis=0)
        returns = [episode.get_return() for episode in valid_episodes]
        # These keys are the columns of agent.csv.
        results = {
            "cycles": self.episode_count,
            "diverged": new_count - len(valid_episodes),
            "reward": float(np.mean(returns or [np.nan])),
            **dict(zip(METRIC_NAMES, mean_metrics.tolist(), strict=True)),
        }
        self.metrics.log_dict(results, key=RESULTS_KEY, reduce="item")

    def run_episodes(
        self, seeds: Sequence[int], *, explore: bool, actor_weights: dict[str, Any] | None = None
    ) -> list[SingleAgentEpisode]:
        """Return an episode for each of `seeds`, in order. The default actor is the current one."""
        weights = actor_weights or self.get_actor_weights()
        runner_count = self.config.num_env_runners
        if not runner_count:
            local_runner = self.env_runner_group.local_env_runner
            return list(local_runner.run_episodes(weights, seeds, explore))
        episodes_by_runner = self.env_runner_group.foreach_env_runner(
            lambda runner: runner.run_episodes(
                weights, seeds[runner.worker_index - 1 :: runner_count], explore
            ),
            local_env_runner=False,
        )
        episodes_by_seed = {
            episode.get_infos(0)["seed"]: episode
            for episodes in episodes_by_runner
            for episode in episodes
        }
        return [episodes_by_seed[seed] for seed in seeds]

    def get_actor_weights(self) -> dict[str, Any]:
        """Return a copy of the learner's actor weights. The runners' weights may be stale."""
        weights = self.learner_group.get_weights()[DEFAULT_MODULE_ID]
        return {
            name.removeprefix("actor."): values.copy()
            for name, values in weights.items()
            if name.startswith("actor.")
        }

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        state = {"replay": dict(self.replay_buffer.columns), "cycles_done": self.episode_count}
        return super().get_state(*args, **kwargs) | state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.replay_buffer.columns, self.episode_count = dict(state["replay"]), state["cycles_done"]

    def _run_update(self, rng: np.random.Generator) -> list[float]:
        """Take one gradient step, and return the values of `METRIC_NAMES`."""
        batch_size = self.config.agent.batch_size
        batch = self.replay_buffer.sample_batch(batch_size, rng)
        batch[TARGET_NOISE] = rng.standard_normal(batch[Columns.ACTIONS].shape, np.float32)
        (result,) = self.learner_group.update(
            batch=MultiAgentBatch({DEFAULT_MODULE_ID: SampleBatch(batch)}, batch_size)
        )
        return [float(result[DEFAULT_MODULE_ID][name]) for name in METRIC_NAMES]
