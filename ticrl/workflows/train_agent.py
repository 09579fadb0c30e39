"""Train the agent, and export its best actor as a policy."""

import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from ticrl.agent.config import AgentRunConfig
from ticrl.agent.tasks import ProxyTask, create_env_config, prepare_proxy_tasks
from ticrl.console import log_message, show_progress
from ticrl.curriculum.policy import Policy
from ticrl.data.label_noise import LabelNoiseKind
from ticrl.runtime.errors import retry_on_worker_failure
from ticrl.scoring.feature_cache import FeaturizedDataset
from ticrl.storage import artifacts
from ticrl.storage.serialization import load_checkpoint, save_checkpoint
from ticrl.storage.tables import write_table, write_tensorboard_scalars
from ticrl.training.budget import Budget
from ticrl.workflows.config import RunConfig
from ticrl.workflows.context import Measurer, Preset, Quality, RunContext, document_run_arguments
from ticrl.workflows.manifest import build_agent_inputs, build_score_inputs, get_pinned_measurer
from ticrl.workflows.run_directory import Location, RunDirectory
from ticrl.workflows.score import refresh_report, write_scores


@document_run_arguments
def train_agent(
    data: Location,
    out: Location | None = None,
    *,
    cycles: int | None = None,
    seed: int | None = None,
    config: Location | None = None,
    preset: Preset | None = None,
    measurer: Measurer | None = None,
    quality: Quality | None = None,
    splits: Location | None = None,
    corrections: Location | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    label_noise: float | None = None,
    label_noise_kind: LabelNoiseKind | None = None,
    thumbnails: bool | None = None,
    address: str | None = None,
    workers: int | None = None,
    cpus_per_worker: float | None = None,
    gpus_per_worker: float | None = None,
    **settings: Any,
) -> Policy:
    """Train an agent on `data`. Write `policy.safetensors` and `agent.csv`, and return the policy.

    Parameters
    ----------
    cycles
        The number of the agent's episodes. Each trains one `learner` model.
    """
    context = RunContext.from_arguments(locals())
    context.log_unused_settings(trains_agent=True)
    with context.ray:
        dataset = context.load_dataset()
        inputs = build_score_inputs(dataset, context.config) | build_agent_inputs(context.config)
        with context.open_directory(inputs) as directory:
            scored = write_scores(dataset, context, directory)
            policy = write_policy(scored.featurized, context, directory)
            refresh_report(directory, context)
    log_message(f"Wrote {directory}.")
    return policy


def write_policy(
    dataset: FeaturizedDataset, context: RunContext, directory: RunDirectory
) -> Policy:
    """Run the `agent` step from its last checkpoint. An existing policy is kept."""

    def count_saved_iterations() -> int:
        state = load_checkpoint(directory, artifacts.AGENT_CHECKPOINT)
        return len(state["rows"]) if state else 0

    if not directory.has_file(artifacts.POLICY):
        proxy_tasks = prepare_proxy_tasks(dataset, extract_agent_run_config(context.config))
        retry_on_worker_failure(
            lambda: _run_agent_training(proxy_tasks, context, directory), count_saved_iterations
        )
    directory.remove_file(artifacts.AGENT_CHECKPOINT)
    return Policy.load(directory.local / artifacts.POLICY)


def extract_agent_run_config(config: RunConfig) -> AgentRunConfig:
    """Return the settings of `config` that agent training uses."""
    return AgentRunConfig(
        seed=config.seed,
        measurer=config.measurer,
        agent=config.agent,
        learner=config.learner,
        reward=config.reward,
        noise=config.noise,
    )


def create_policy(
    actor_weights: dict[str, Any], proxy_tasks: Sequence[ProxyTask], config: RunConfig
) -> Policy:
    """Return the frozen policy of an actor, with the settings that it was trained with."""
    round_count = Budget(config.learner, len(proxy_tasks[0].task.train)).round_count
    origin = {"measurer": get_pinned_measurer(config), **build_agent_inputs(config)["agent"]}
    return Policy(actor_weights, config.agent.control, round_count, origin)


def _run_agent_training(
    proxy_tasks: Sequence[ProxyTask], context: RunContext, directory: RunDirectory
) -> None:
    config, agent = context.config, context.config.agent
    pool = context.ray.plan_pool(
        agent.episodes_per_iteration, use_gpus=not config.learner.uses_embeddings
    )
    if pool.workers < (context.ray.resources.workers or 0):
        log_message(
            f"Using only {pool.workers} workers, one per episode of an iteration. "
            "Increase agent.parallel_cycles to use more."
        )
    # Imported here, because RLlib takes seconds to import and a finished run does not need it.
    from ticrl.agent.trainer import AgentTrainer

    env_config = create_env_config(proxy_tasks, extract_agent_run_config(config))
    start_time = time.perf_counter()
    with closing(AgentTrainer(env_config, agent, config.noise, config.seed, pool)) as trainer:
        if state := load_checkpoint(directory, artifacts.AGENT_CHECKPOINT):
            trainer.load_state_dict(state)
            log_message(f"Resuming the agent after {trainer.episode_count} episodes.")
        with show_progress("Training the agent", agent.cycles, trainer.episode_count) as advance:
            while not trainer.finished:
                previous_count = trainer.episode_count
                trainer.step()
                save_checkpoint(directory, artifacts.AGENT_CHECKPOINT, trainer.state_dict())
                write_table(directory, artifacts.AGENT_HISTORY, trainer.get_history())
                advance(trainer.episode_count - previous_count)
        history = trainer.get_history()
        write_table(directory, artifacts.AGENT_HISTORY, history)
        write_tensorboard_scalars(directory / artifacts.TENSORBOARD / "agent", history, "cycles")
        policy = create_policy(trainer.get_best_actor(), proxy_tasks, config)
        directory.write_bytes(artifacts.POLICY, policy.to_bytes())
    best_row = history[history["chosen"]].iloc[0]
    log_message(
        f"Selected the actor after {best_row['cycles']:.0f} of {agent.cycles} episodes. "
        f"Training took {time.perf_counter() - start_time:.0f} s."
    )
