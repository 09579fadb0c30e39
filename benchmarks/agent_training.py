"""Agent training, against Stable-Baselines3's DDPG in the same environment."""

import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.results import BenchmarkResult
from benchmarks.timing import measure_seconds
from benchmarks.workspace import Workspace
from ticrl.agent.env import EnvConfig, evaluate_policy
from ticrl.agent.tasks import create_env_config, prepare_proxy_tasks
from ticrl.curriculum.policy import Policy
from ticrl.workflows.context import RunContext
from ticrl.workflows.score import featurize_dataset
from ticrl.workflows.train_agent import extract_agent_run_config

_EPISODE_COUNT, _CNN_EPISODE_COUNT = 160, 3
_EVALUATION_SEEDS = range(100, 108)


def benchmark_agent_training(workspace: Workspace) -> Iterator[BenchmarkResult]:
    """Compare the training time and the validation accuracy of both agents."""
    from benchmarks.peers.sb3_ddpg import train_policy

    table, output_directory = workspace.write_label_table(0.3), workspace.create_directory()
    workspace.run_ticrl("score", table, "--quality", "fast", "--out", output_directory)
    flags = "--cycles", _EPISODE_COUNT, "--out", output_directory
    process = workspace.run_ticrl("agent", table, "--quality", "fast", *flags)
    with patch.dict("os.environ", TICRL_CACHE=str(workspace.shared_cache)):
        mlp_env, cnn_env = (_build_env_config(table, name) for name in ("head", "cnn-small"))
    policy = Policy.load(output_directory / "policy.safetensors")

    start_time = time.perf_counter()
    sb3_policy = train_policy(mlp_env, _EPISODE_COUNT)
    sb3_seconds = time.perf_counter() - start_time
    hold_policy = Policy.create_hold(mlp_env.policy_config, policy.rounds)
    workload = (
        f"`agent`, {_EPISODE_COUNT} episodes of `head`. Validation accuracy: "
        f"TiCRL {_compute_mean_accuracy(mlp_env, policy):.1%}, "
        f"Stable-Baselines3 {_compute_mean_accuracy(mlp_env, sb3_policy):.1%}, "
        f"constant threshold {_compute_mean_accuracy(mlp_env, hold_policy):.1%}"
    )
    yield BenchmarkResult(workload, process.seconds, sb3_seconds, process.peak_megabytes)

    cnn_seconds = measure_seconds(lambda: train_policy(cnn_env, _CNN_EPISODE_COUNT))
    workload = (
        f"`agent`, against {_EPISODE_COUNT} episodes of `cnn-small`, "
        f"extrapolated from {_CNN_EPISODE_COUNT}"
    )
    extrapolated_seconds = cnn_seconds * _EPISODE_COUNT / _CNN_EPISODE_COUNT
    yield BenchmarkResult(workload, process.seconds, extrapolated_seconds)


def _build_env_config(table: Path, learner: str) -> EnvConfig:
    # The paired reward's baseline episodes would add to Stable-Baselines3's time.
    context = RunContext.create(
        table, quality="fast", learner=learner, reward={"schedule": "telescoping"}
    )
    featurized = featurize_dataset(context.load_dataset(), context.config, context.ray)
    config = extract_agent_run_config(context.config)
    return create_env_config(prepare_proxy_tasks(featurized, config), config)


def _compute_mean_accuracy(env_config: EnvConfig, policy: Policy) -> float:
    """Average over `_EVALUATION_SEEDS`. A diverged episode counts as accuracy 0."""
    accuracies = [evaluate_policy(env_config, policy, seed) or 0.0 for seed in _EVALUATION_SEEDS]
    return float(np.mean(accuracies))
