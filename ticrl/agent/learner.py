"""The actor and critic networks, and the DDPG update."""

import copy
from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from ticrl.curriculum.state import MIN_THRESHOLD, OBSERVATION_SIZE, PolicyConfig

TARGET_NOISE = "target_noise"
"""The batch column of standard normal samples, so that the learner needs no RNG state."""
METRIC_NAMES = ("actor_loss", "critic_loss", "q")
_PRE_TANH_ACTION = "pre_tanh_action"


class MLP(nn.ModuleList):
    """Two hidden layers with ReLU. The parameter names are those of `Policy.weights`."""

    def __init__(self, input_size: int, hidden_size: int, output_size: int) -> None:
        output_layer = nn.Linear(hidden_size, output_size)
        # An untrained actor then keeps the threshold constant, which is a strong baseline.
        nn.init.zeros_(output_layer.weight)
        nn.init.zeros_(output_layer.bias)
        super().__init__(
            [nn.Linear(input_size, hidden_size), nn.Linear(hidden_size, hidden_size), output_layer]
        )

    def forward(self, values: Tensor) -> Tensor:
        for index, layer in enumerate(self):
            values = layer(values.relu() if index else values)
        return values


class ActorCritic(TorchRLModule):
    """The actor, the critic and their target networks. Checkpoints use these attribute names."""

    def setup(self) -> None:
        config: Any = self.model_config
        self.policy_config: PolicyConfig = config["policy_config"]
        hidden_size, action_size = config["hidden_size"], self.policy_config.actions
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(config["seed"])
            self.actor = MLP(OBSERVATION_SIZE, hidden_size, action_size)
            self.critic = MLP(OBSERVATION_SIZE + action_size - 1, hidden_size, 1)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)

    def compute_q(self, critic: nn.Module, observations: Tensor, actions: Tensor) -> Tensor:
        """Return Q(observations, actions) according to `critic`.

        The critic receives the resulting threshold instead of the first action. One action barely
        changes the return, so learning its effect from a separate input needs many more episodes.
        """
        threshold, change, other_features = observations.tensor_split((1, 2), dim=1)
        # Clipped as in `SchedulerState.apply_action`: an action has no effect beyond the bounds.
        step = self.policy_config.max_step * actions[:, :1]
        next_threshold = (threshold + step).clamp(MIN_THRESHOLD, 1)
        if self.policy_config.state == "relative":
            change = change + next_threshold - threshold
        # The actor's gradient comes from these two inputs, so they are scaled to a std near 1.
        inputs = (4 * next_threshold - 2, 4 * change, other_features, actions[:, 1:])
        q: Tensor = critic(torch.cat(inputs, dim=1))
        return q.squeeze(1)

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {Columns.ACTIONS: torch.tanh(self.actor(batch[Columns.OBS]))}

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {_PRE_TANH_ACTION: self.actor(batch[Columns.OBS])}


class DDPGLearner(TorchLearner):
    """DDPG with target policy smoothing."""

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        module: Any = self.module[module_id]
        for name, network, learning_rate in (
            ("actor", module.actor, config.agent.actor_learning_rate),
            ("critic", module.critic, config.agent.critic_learning_rate),
        ):
            parameters = list(network.parameters())
            self.register_optimizer(
                module_id=module_id,
                optimizer_name=name,
                optimizer=torch.optim.Adam(parameters, lr=learning_rate, fused=True),
                params=parameters,
            )

    def compute_loss_for_module(
        self, *, module_id: str, config: Any, batch: dict[str, Any], fwd_out: dict[str, Any]
    ) -> Tensor:
        module: Any = self.module[module_id]
        observations, next_observations = batch[Columns.OBS], batch[Columns.NEXT_OBS]

        with torch.no_grad():
            clip = config.noise.target_clip
            smoothing = (config.noise.target * batch[TARGET_NOISE]).clamp(-clip, clip)
            next_actions = (module.target_actor(next_observations).tanh() + smoothing).clamp(-1, 1)
            next_q = module.compute_q(module.target_critic, next_observations, next_actions)
            not_done = 1 - batch[Columns.TERMINATEDS]
            target_q = batch[Columns.REWARDS] + config.agent.gamma * not_done * next_q
        q = module.compute_q(module.critic, observations, batch[Columns.ACTIONS])
        critic_loss: Tensor = (q - target_q).square().mean()

        # RLlib backpropagates one summed loss, and the actor loss must not update the critic.
        module.critic.requires_grad_(False)
        pre_tanh_action = fwd_out[_PRE_TANH_ACTION]
        actor_q = module.compute_q(module.critic, observations, pre_tanh_action.tanh())
        actor_loss: Tensor = -actor_q.mean()
        module.critic.requires_grad_(True)

        values = (actor_loss.item(), critic_loss.item(), q.mean().item())
        self.metrics.log_dict(dict(zip(METRIC_NAMES, values, strict=True)), key=module_id, window=1)
        penalty: Tensor = config.agent.action_penalty * pre_tanh_action.square().mean()
        return critic_loss + actor_loss + penalty

    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        module: Any = self.module[DEFAULT_MODULE_ID]
        config: Any = self.config
        target_parameters = [*module.target_actor.parameters(), *module.target_critic.parameters()]
        parameters = [*module.actor.parameters(), *module.critic.parameters()]
        with torch.no_grad():
            torch._foreach_lerp_(target_parameters, parameters, config.agent.tau)
