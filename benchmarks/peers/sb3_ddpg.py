"""Stable-Baselines3's DDPG, with TiCRL's network sizes, exploration noise and update count."""

from types import SimpleNamespace

import numpy as np
from stable_baselines3 import DDPG
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from ticrl.agent.config import AgentConfig, ExplorationConfig
from ticrl.agent.env import CurriculumEnv, EnvConfig


def train_policy(env_config: EnvConfig, episode_count: int) -> SimpleNamespace:
    """Train for `episode_count` episodes. Return the part of `Policy` that evaluation uses."""
    config, noise = AgentConfig(), ExplorationConfig()
    exploration = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, noise.sigma), noise.theta, 1)
    agent = DDPG(
        "MlpPolicy",
        CurriculumEnv({"config": env_config}),
        buffer_size=config.replay_size,
        batch_size=config.batch_size,
        tau=config.tau,
        gamma=config.gamma,
        gradient_steps=int(config.updates_per_round),
        action_noise=exploration,
        policy_kwargs={"net_arch": [config.hidden] * 2},
        seed=0,
        device="cpu",
    )
    trainer, _ = env_config.episode_factory(0)
    agent.learn(episode_count * (trainer.budget.round_count - 1))

    def compute_actions(observation: np.ndarray) -> np.ndarray:
        actions, _ = agent.predict(observation, deterministic=True)
        return actions / env_config.policy_config.max_step

    return SimpleNamespace(config=env_config.policy_config, compute_actions=compute_actions)
