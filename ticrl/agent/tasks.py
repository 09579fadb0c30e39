"""Proxy tasks: the small in-memory classification problems that the agent's episodes train on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ticrl.agent.config import AgentRunConfig
from ticrl.agent.env import EnvConfig
from ticrl.curriculum.base import DifficultyRanking
from ticrl.data.label_noise import inject_label_noise
from ticrl.errors import InputError
from ticrl.models.factory import load_model_spec
from ticrl.models.spec import ModelSpec
from ticrl.random_streams import create_rng
from ticrl.scoring.difficulty import DifficultyComponents, compute_components, rank_within_classes
from ticrl.scoring.feature_cache import FeaturizedDataset
from ticrl.scoring.linear_probe import fit_probe
from ticrl.scoring.teacher import Teacher
from ticrl.training.config import TrainingConfig
from ticrl.training.data import ArrayDataset, ClassificationTask, ResizedImages
from ticrl.training.distillation import TeacherTargets
from ticrl.training.trainer import Trainer

_MAX_DIMENSION_DIVISOR = 16
_MAX_LEARNING_RATE_DIVISOR = 4


@dataclass(frozen=True)
class ProxyTask:
    """A task with one label noise rate, and the difficulty components of its training pages."""

    task: ClassificationTask
    components: DifficultyComponents


@dataclass(frozen=True)
class EpisodeFactory:
    """Creates an episode's trainer. Consecutive seeds use `tasks` in round-robin order."""

    tasks: list[ClassificationTask]
    rankings: list[DifficultyRanking]
    learner: TrainingConfig

    def __call__(self, seed: int) -> tuple[Trainer, DifficultyRanking]:
        task_index = seed % len(self.tasks)
        task, learner = self.tasks[task_index], self.learner
        if learner.uses_embeddings:
            rng = create_rng("proxy_randomization", seed)
            task, learner = _randomize_proxy_task(task, learner, rng)
        return Trainer(task, learner, seed), self.rankings[task_index]


def prepare_proxy_tasks(dataset: FeaturizedDataset, config: AgentRunConfig) -> list[ProxyTask]:
    """Return one task per rate in `agent.label_noises`. The tasks share their input arrays."""
    learner, num_classes = config.learner, dataset.num_classes
    rng = create_rng("proxy_tasks", config.seed)
    splits = [
        _sample_stratified(indices, dataset.labels, config.agent.max_pages, rng)
        for indices in (dataset.train_indices, dataset.val_indices)
    ]
    train_features = dataset.features.select_rows(splits[0])
    trusted = dataset.select_trusted(splits[0])
    model_spec = _load_learner_spec(learner, num_classes)
    proxy_tasks: list[ProxyTask] = []
    inputs = _load_inputs(dataset, splits, learner)
    for noise_rate in config.agent.label_noises:
        labels = [
            inject_label_noise(dataset.labels[indices], noise_rate, num_classes, rng)
            for indices in splits
        ]
        if trusted is not None:
            labels[0] = np.where(trusted.mask, dataset.labels[splits[0]], labels[0])
        components = compute_components(
            train_features, labels[0], num_classes, config.measurer, config.seed, trusted
        )
        targets = None
        if isinstance(teacher := components.probe, Teacher):
            targets = TeacherTargets.from_teacher(
                teacher, labels[0], train_features.embeddings, learner
            )
            labels[0] = targets.probabilities.argmax(1)
        train, val = map(ArrayDataset, inputs, labels)
        task = ClassificationTask(train, val, num_classes, model_spec, targets)
        proxy_tasks.append(ProxyTask(task, components))
    return proxy_tasks


def create_env_config(proxy_tasks: Sequence[ProxyTask], config: AgentRunConfig) -> EnvConfig:
    """Rank the pages of `proxy_tasks` with `config.measurer`, and return the environment config."""
    rankings = []
    for proxy in proxy_tasks:
        ranking = DifficultyRanking.from_components(proxy.components, config.measurer, config.seed)
        if proxy.task.targets is not None:
            ranking = ranking.with_soft_targets(
                proxy.task.targets.probabilities, config.learner.teacher_weight
            )
        rankings.append(ranking)
    factory = EpisodeFactory([proxy.task for proxy in proxy_tasks], rankings, config.learner)
    return EnvConfig(factory, config.agent.control, config.reward, config.agent.patience)


def _load_inputs(
    dataset: FeaturizedDataset, splits: Sequence[NDArray[np.intp]], learner: TrainingConfig
) -> list[NDArray[Any]]:
    """Return each split's images, or its embeddings as the training split standardizes them."""
    if not learner.uses_embeddings:
        return [
            ResizedImages(dataset.pixels.select_rows(indices), learner.image_size).load_all()
            for indices in splits
        ]
    embeddings, train_indices = dataset.features.get_primary_embeddings(), splits[0]
    probe = fit_probe(
        embeddings.select_rows(train_indices), dataset.labels[train_indices], dataset.num_classes
    )
    return [probe.standardize(embeddings[indices]) for indices in splits]


def _load_learner_spec(learner: TrainingConfig, num_classes: int) -> ModelSpec | None:
    if learner.uses_embeddings:
        return None
    spec = load_model_spec(learner.model, learner.image_size, num_classes, learner.ocr_language)
    if "ocr_language" in spec.architecture:
        raise InputError(
            f"learner.model = {learner.model} needs OCR, which only classifier.model supports."
        )
    return spec


def _randomize_proxy_task(
    task: ClassificationTask, learner: TrainingConfig, rng: np.random.Generator
) -> tuple[ClassificationTask, TrainingConfig]:
    """Domain randomization: keep a random subset of the features, and lower the learning rate.

    Without it, the agent interprets slow learning, as in a CNN, as a lack of training pages, and
    raises the threshold until incorrect labels are included.
    """
    dimension = task.train.inputs[:1].size
    permutation = rng.permutation(dimension)
    columns = permutation[: math.ceil(dimension / _MAX_DIMENSION_DIVISOR ** rng.random())]
    train, val = (
        ArrayDataset(split.inputs[:].take(columns, 1), split.labels)
        for split in (task.train, task.val)
    )
    learning_rate = learner.learning_rate / _MAX_LEARNING_RATE_DIVISOR ** rng.random()
    randomized_learner = learner.model_copy(update={"learning_rate": learning_rate})
    return replace(task, train=train, val=val), randomized_learner


def _sample_stratified(
    indices: NDArray[np.intp], labels: NDArray[np.int64], max_count: int, rng: np.random.Generator
) -> NDArray[np.intp]:
    """Return about `max_count` of `indices`, with at least one of each class."""
    ranks = rank_within_classes(rng.random(len(indices)), labels[indices])
    plan = DifficultyRanking(ranks, labels[indices]).select_by_threshold(max_count / len(indices))
    return indices[plan.mask]
