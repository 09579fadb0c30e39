"""The `Objective` that tunes the agent: a trial trains one agent, and its weights are an actor."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from ticrl.agent.config import AgentRunConfig
from ticrl.agent.env import evaluate_policy
from ticrl.agent.tasks import ProxyTask, create_env_config
from ticrl.curriculum.policy import Policy
from ticrl.errors import InputError
from ticrl.training.budget import Budget
from ticrl.tuning.objective import Checkpoint, Objective, StepResult, Trial, TrialConfig, Weights
from ticrl.tuning.search_space import ENCODER_SETTINGS, ParameterRange, SweepSpec

if TYPE_CHECKING:
    from ticrl.agent.trainer import AgentTrainer

# Settings that need the dataset or model files. The driver prepares each of their combinations.
_PREPARED_SETTINGS = (
    *ENCODER_SETTINGS,
    "learner.model",
    "learner.image_size",
    "learner.teacher_weight",
    "learner.distillation_weight",
    "agent.max_pages",
)
_EVALUATION_SETTINGS = (
    "seed",
    "label_noise",
    "label_noise_kind",
    "agent.label_noises",
    "agent.validation_cycles",
)
# Above the seeds of `AgentTrainer`'s evaluation episodes, and below `FIRST_TRAINING_SEED`.
_FIRST_HELD_OUT_SEED = 1 << 20

PreparedInputs = tuple[AgentRunConfig, list[ProxyTask]]


@dataclass(frozen=True)
class AgentObjective(Objective):
    """Contains the resolved settings and proxy tasks for every point of the search space."""

    prepared_inputs: Mapping[str, PreparedInputs]

    @classmethod
    def from_spec(
        cls, spec: SweepSpec, prepare_inputs: Callable[[TrialConfig], PreparedInputs]
    ) -> Self:
        """Call `prepare_inputs` for each combination of the swept settings that need files."""
        configs = spec.list_combinations(_PREPARED_SETTINGS)
        return cls({_get_preparation_key(config): prepare_inputs(config) for config in configs})

    @property
    def uses_gpus(self) -> bool:
        return not all(base.learner.uses_embeddings for base, _ in self.prepared_inputs.values())

    def get_trial_inputs(self, config: TrialConfig) -> PreparedInputs:
        """Return the complete settings and the proxy tasks of the trial with `config`."""
        base_config, proxy_tasks = self.prepared_inputs[_get_preparation_key(config)]
        return base_config.with_overrides(config), proxy_tasks

    def create_trial(self, config: TrialConfig, checkpoint: Checkpoint | None) -> Trial:
        # Imported here, because RLlib takes seconds to import and the driver does not need it.
        from ticrl.agent.trainer import AgentTrainer

        run_config, proxy_tasks = self.get_trial_inputs(config)
        env_config = create_env_config(proxy_tasks, run_config)
        trainer = AgentTrainer(
            env_config, run_config.agent, run_config.noise, run_config.seed, pool=None
        )
        if checkpoint:
            trainer.load_state_dict(checkpoint)
        return _AgentTrial(trainer)

    def evaluate_weights(self, config: TrialConfig, weights: Weights, seed_index: int) -> float:
        run_config, proxy_tasks = self.get_trial_inputs(config)
        round_count = Budget(run_config.learner, len(proxy_tasks[0].task.train)).round_count
        policy = Policy(weights, run_config.agent.control, round_count)
        env_config = create_env_config(proxy_tasks, run_config)
        # A policy with which the learner diverges scores 0, as in `AgentTrainer`.
        return evaluate_policy(env_config, policy, _FIRST_HELD_OUT_SEED + seed_index) or 0.0


@dataclass(frozen=True)
class _AgentTrial(Trial):
    trainer: "AgentTrainer"

    def step(self) -> StepResult:
        self.trainer.step()
        while not self.trainer.is_candidate_iteration:
            self.trainer.step()
        return StepResult(
            score=self.trainer.get_best_score(),
            best_weights=self.trainer.get_best_actor(),
            history=self.trainer.get_history().to_dict("records"),  # type: ignore[arg-type]
            checkpoint=None if self.trainer.finished else self.trainer.state_dict(),
        )

    def close(self) -> None:
        self.trainer.close()


def validate_agent_parameter(name: str, values: ParameterRange) -> None:
    """Raise `InputError` if an agent sweep cannot search the setting `name` over `values`."""
    if name in _EVALUATION_SETTINGS:
        raise InputError(
            f"Search space key {name!r} changes the evaluation data, so val_accuracy would not be "
            "comparable across trials. Move it to `settings`."
        )
    if name.partition(".")[0] not in AgentRunConfig.model_fields:
        raise InputError(
            f"Search space key {name!r} does not affect agent training. The agent's episodes use "
            "the `learner` settings."
        )
    if name in _PREPARED_SETTINGS:
        values.require_choice(name)


def _get_preparation_key(config: TrialConfig) -> str:
    return json.dumps([config.get(name) for name in _PREPARED_SETTINGS])
