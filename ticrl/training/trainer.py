"""`Trainer`: the training loop of `fit`, `compare`, the sweeps and the RL environment."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ticrl.curriculum.base import RoundPlan, Schedule, TrainingProgress
from ticrl.curriculum.shuffling import ShuffledIndexStream
from ticrl.curriculum.state import RoundMetrics
from ticrl.models.cnn import build_mlp_head
from ticrl.models.device import get_default_device
from ticrl.models.factory import create_model, has_static_graph, load_model_spec
from ticrl.models.spec import Architecture
from ticrl.random_streams import create_rng, create_torch_seed
from ticrl.training.budget import Budget
from ticrl.training.config import TrainingConfig
from ticrl.training.cuda_graph import CudaGraphStep
from ticrl.training.data import ArrayDataset, ClassificationTask, preload_to_gpu, to_device
from ticrl.training.ddp import SINGLE_PROCESS, DistributedContext
from ticrl.training.distillation import DistillationModel
from ticrl.training.evaluation import compute_logits
from ticrl.training.losses import compute_sample_losses
from ticrl.training.metrics import compute_loss_and_accuracy
from ticrl.training.optim import ModelOptimizer
from ticrl.training.step import TrainingStep

TrainerState = dict[str, Any]
"""The result of `Trainer.state_dict`."""


class DivergedError(ArithmeticError):
    """The training or validation loss is not finite."""


class Trainer:
    """Trains a new classifier on `task`, one round at a time, until the budget is spent.

    `iter_rounds` lets a `Schedule` plan the rounds, and `train_round` trains one given plan. Runs
    are determined by `seed`, and leave torch's global RNG state unchanged.
    """

    def __init__(
        self,
        task: ClassificationTask,
        config: TrainingConfig,
        seed: int,
        context: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        config = config.resolve()
        self.task, self.config, self._seed, self._context = task, config, seed, context
        self.budget = Budget(config, len(task.train) - task.unlabeled_count)
        self.history: list[dict[str, float]] = []
        """The rows of `history.csv`: one for each finished round."""
        self.view_counts = np.zeros(len(task.train), np.int64)
        """How often each sample has been trained on."""
        self.seconds = 0.0
        """The time spent in `iter_rounds`."""
        self.on_batch_end: Callable[[int], None] = lambda batch_size: None
        """A callback that gets the size of each batch, for a progress bar."""
        # An MLP on embeddings is too small to benefit from a GPU or from mixed precision.
        self._device = torch.device("cpu") if config.uses_embeddings else get_default_device()
        self._sample_losses = torch.full((len(task.train),), math.nan, device=self._device)
        self._index_stream = ShuffledIndexStream(len(task.train), seed)
        self._schedule_state: dict[str, Any] | None = None
        with self._seed_torch():
            model, self.architecture = self._create_model()
            self.model: nn.Module = model.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            self._gpu_inputs = preload_to_gpu(task.train.inputs, self._device)
            trained_model, self._projection = self._add_projection()
        ddp_model = context.wrap_ddp(trained_model, find_unused_parameters=config.pretrained)
        self._optimizer = ModelOptimizer(self.model, config, list(self._projection.parameters()))
        self._step = TrainingStep(ddp_model, self._optimizer, config)
        self._full_batch_step = self._create_full_batch_step()
        val_order = create_rng("validation_subset", seed).permutation(len(task.val))
        self._val_subset_indices = np.sort(val_order[: self.budget.val_subset_size])

    @property
    def budget_fraction(self) -> float:
        """The fraction of the page-view budget that is spent."""
        return int(self.view_counts.sum()) / self.budget.total_views

    @property
    def finished(self) -> bool:
        """Whether the whole budget is spent."""
        return self.budget_fraction >= 1

    @property
    def sample_losses(self) -> NDArray[np.float32]:
        """Each sample's most recent training loss; NaN if it has not been trained on."""
        return self._sample_losses.cpu().numpy()

    def get_progress(self) -> TrainingProgress:
        """Return the input of `Schedule.plan_round` for the next round."""
        return TrainingProgress(len(self.history), self.budget_fraction, self.sample_losses)

    def iter_rounds(self, schedule: Schedule) -> Iterator[RoundMetrics]:
        """Train the remaining rounds as `schedule` plans them, and yield their metrics.

        `schedule` must be a new instance. It is first restored to the trainer's current round.
        """
        if self._schedule_state is not None:
            schedule.load_state_dict(self._schedule_state)
        else:
            # A format 1 checkpoint has no schedule state.
            for row in self.history:
                schedule.observe(RoundMetrics.from_dict(row))
        while not self.finished:
            start_time = time.perf_counter()
            metrics = self.train_round(schedule.plan_round(self.get_progress()))
            schedule.observe(metrics)
            self._schedule_state = schedule.state_dict()
            self.seconds += time.perf_counter() - start_time
            yield metrics

    def train_round(self, plan: RoundPlan) -> RoundMetrics:
        """Train and validate one round. Raise `DivergedError` if a loss is not finite."""
        round_index, spent_views = len(self.history), int(self.view_counts.sum())
        selected_count = int(plan.mask.sum())
        views = self.budget.get_round_views(round_index, spent_views, selected_count)
        indices = self._index_stream.take_indices(plan.mask, views)
        self._schedule_state = None  # It is stale until a schedule has observed this round.
        with self._seed_torch():
            train_loss, train_accuracy = self._train_batches(indices, plan.weights, spent_views)
        self.view_counts += np.bincount(indices, minlength=len(self.view_counts))
        val_loss, val_accuracy = self._evaluate_val_subset()
        if not math.isfinite(train_loss + val_loss):
            raise DivergedError(f"The loss is not finite in round {round_index + 1}.")
        metrics = RoundMetrics(train_loss, val_loss, train_accuracy, val_accuracy)
        self.history.append(
            {
                "round": round_index + 1,
                "threshold": plan.threshold,
                "share": selected_count / len(self.view_counts),
                "page_views": spent_views + views,
                **metrics.to_dict(),
            }
        )
        return metrics

    def evaluate_val_split(self) -> tuple[float, float]:
        """Return the loss and the accuracy on the whole validation split."""
        return compute_loss_and_accuracy(self._compute_logits(self.task.val), self.task.val.labels)

    def state_dict(self) -> dict[str, Any]:
        """Return the contents of a checkpoint. It has no RNG state: each round is seeded anew."""
        tensors = {
            "model": self.model.state_dict(),
            "projection": self._projection.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "page_losses": self._sample_losses,
        }
        return {
            "tensors": tree_map_only(Tensor, lambda tensor: tensor.numpy(force=True), tensors),
            "history": self.history,
            "views": self.view_counts,
            "seconds": self.seconds,
            "position": self._index_stream.position,
            "shuffle_version": self._index_stream.version,
            "schedule": self._schedule_state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`. Format 1 lacks the keys that are optional here."""
        tensors = tree_map_only(np.ndarray, torch.tensor, state["tensors"])
        self.model.load_state_dict(tensors["model"])
        self._projection.load_state_dict(tensors.get("projection", {}))
        self._optimizer.load_state_dict(tensors["optimizer"])
        # An existing CUDA graph would keep updating the optimizer's previous state tensors.
        self._full_batch_step = self._create_full_batch_step()
        self._sample_losses = tensors["page_losses"].to(self._device)
        self.history, self.view_counts = list(state["history"]), state["views"].copy()
        self.seconds, self._schedule_state = state["seconds"], state.get("schedule")
        self._index_stream = ShuffledIndexStream(
            len(self.task.train), self._seed, state["position"], state.get("shuffle_version", 1)
        )

    def _create_model(self) -> tuple[nn.Module, Architecture]:
        task, config = self.task, self.config
        if config.uses_embeddings:
            return build_mlp_head(task.train.inputs[:1].size, task.num_classes), {}
        spec = task.model_spec or load_model_spec(
            config.model, config.image_size, task.num_classes, config.ocr_language
        )
        return create_model(spec), spec.architecture

    def _add_projection(self) -> tuple[nn.Module, nn.Module]:
        """Return the module to train, and its projection onto the teacher's embeddings, if any."""
        targets = self.task.targets
        if targets is None or not targets.embeddings.shape[1]:
            return self.model, nn.Identity()
        indices = np.zeros(1, np.intp)
        sample_inputs = self._load_batch(indices, to_device(indices, self._device))
        model = DistillationModel(self.model, sample_inputs, targets.embeddings.shape[1])
        return model, model.projection

    def _create_full_batch_step(self) -> Callable[..., Tensor]:
        """Return the step for batches of `config.batch_size`: a CUDA graph where possible."""
        is_single_gpu = self._device.type == "cuda" and self._context.world_size == 1
        is_capturable = is_single_gpu and has_static_graph(self.architecture)
        return CudaGraphStep(self._step) if is_capturable else self._step

    def _train_batches(
        self, indices: NDArray[np.intp], weights: NDArray[np.float32] | None, spent_views: int
    ) -> tuple[float, float]:
        """Train on the samples at `indices`, and return their mean loss and their accuracy."""
        self._step.model.train()
        sizes = np.array(self.budget.get_batch_sizes(len(indices)))
        starts = sizes.cumsum() - sizes
        midpoints = spent_views + starts + sizes / 2
        # DDP averages the gradients over ranks, whose slices may differ in size by one sample.
        normalizers = np.repeat(self._context.world_size / sizes, sizes)
        device_indices, labels, loss_weights, learning_rates = (
            to_device(array, self._device)
            for array in (
                indices,
                self.task.train.labels[indices],
                (normalizers * (1 if weights is None else weights[indices])).astype(np.float32),
                np.array([self.budget.get_learning_rate(views) for views in midpoints], np.float32),
            )
        )
        targets, embeddings = labels, torch.empty(len(indices), 0, device=self._device)
        if (teacher_targets := self.task.targets) is not None:
            targets = to_device(teacher_targets.probabilities[indices], self._device)
            embeddings = to_device(teacher_targets.embeddings[indices], self._device)
        logits = torch.zeros(len(indices), self.task.num_classes, device=self._device)
        # This loop reads no value from the device, so it never waits for a GPU.
        for batch, (start, size) in enumerate(zip(starts.tolist(), sizes.tolist(), strict=True)):
            shard = self._context.get_rank_slice(start, start + size)
            step = self._full_batch_step if size == self.config.batch_size else self._step
            inputs = self._load_batch(indices[shard], device_indices[shard])
            logits[shard] = step(
                learning_rates[batch],
                targets[shard],
                embeddings[shard],
                loss_weights[shard],
                *inputs,
            )
            self.on_batch_end(size)
        self._context.all_reduce_sum(logits)
        self._context.broadcast_buffers(self.model)
        losses = compute_sample_losses(logits, labels)
        # A repeated sample gets its mean loss, since indexed assignment is nondeterministic.
        self._sample_losses.scatter_reduce_(0, device_indices, losses, "mean", include_self=False)
        return losses.mean().item(), (logits.argmax(1) == labels).float().mean().item()

    def _load_batch(self, indices: NDArray[np.intp], device_indices: Tensor) -> list[Tensor]:
        dataset = self.task.train
        if self._gpu_inputs is None:
            inputs = to_device(dataset.inputs[indices], self._device)
        else:
            inputs = self._gpu_inputs[device_indices]
        if dataset.tokens is None:
            return [inputs]
        return [inputs, to_device(dataset.tokens[indices], self._device)]

    def _evaluate_val_subset(self) -> tuple[float, float]:
        """Return the round's validation loss and accuracy, or the last ones if it skips them."""
        indices = self._val_subset_indices
        if not self.budget.should_validate(len(self.history), len(indices)):
            return self.history[-1]["val_loss"], self.history[-1]["val_accuracy"]
        logits = np.zeros((len(indices), self.task.num_classes), np.float32)
        shard = self._context.get_rank_slice(0, len(indices))
        if len(indices[shard]):
            logits[shard] = self._compute_logits(self.task.val.select_rows(indices[shard]))
        all_logits = self._context.all_reduce_sum(to_device(logits, self._device)).cpu().numpy()
        return compute_loss_and_accuracy(all_logits, self.task.val.labels[indices])

    def _compute_logits(self, dataset: ArrayDataset) -> NDArray[np.float32]:
        exact = self.config.uses_embeddings
        return compute_logits(self.model, dataset.inputs, dataset.tokens, exact=exact)

    @contextmanager
    def _seed_torch(self) -> Iterator[None]:
        """Seed torch for this round and rank, and restore the caller's RNG state on exit."""
        round_index, rank = len(self.history), self._context.rank
        seed = create_torch_seed("training_round", self._seed, round_index, rank)
        is_cuda = self._device.type == "cuda"
        with torch.random.fork_rng([self._device] if is_cuda else []):
            torch.default_generator.manual_seed(seed)
            if is_cuda:
                torch.cuda.manual_seed(seed)
            yield
