"""Assemble what a classifier is trained from: its initial weights, the pages and the job."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.curriculum.policy import Policy
from ticrl.curriculum.schedules import ScheduleName
from ticrl.data.color import ColorPixels
from ticrl.data.corrected_dataset import load_unreviewed_pages
from ticrl.data.dataset import Dataset
from ticrl.data.ocr import load_or_extract_words, require_tesseract
from ticrl.data.page_cache import PageCache, get_key_image_size
from ticrl.data.transforms import DEFAULT_IMAGE_SIZE, get_stored_image_size
from ticrl.data.unlabeled import UnlabeledPages
from ticrl.errors import InputError
from ticrl.models.factory import load_model_spec
from ticrl.models.spec import ModelSpec
from ticrl.parallel import map_threads
from ticrl.scoring.teacher import Teacher
from ticrl.storage.directory import Directory
from ticrl.storage.shards import ShardedArray
from ticrl.training.config import PROBE_MODEL
from ticrl.training.data import TrainingInputs
from ticrl.training.distillation import TeacherTargets
from ticrl.training.job import TrainingJob
from ticrl.workflows.config import RunConfig
from ticrl.workflows.context import RunContext
from ticrl.workflows.manifest import build_fit_inputs
from ticrl.workflows.score import ScoredDataset, extract_features, load_images, log_unlabeled_pages
from ticrl.workflows.seen_pages import write_seen_pages


@dataclass(frozen=True)
class TrainingSetup:
    """The inputs of training that can be invalid. They are loaded before the pages are scored."""

    context: RunContext
    dataset: Dataset
    model_spec: ModelSpec | None
    """None for `--model probe`."""
    unlabeled: UnlabeledPages | None
    color: bool
    """Whether the labeled pages have color, and the measurer keeps it."""

    @classmethod
    def load(cls, context: RunContext, dataset: Dataset) -> "TrainingSetup":
        """Load the classifier's spec and the pages of `context.unlabeled`."""
        config, model_spec, unlabeled = context.config.classifier, None, None
        if config.model != PROBE_MODEL:
            model_spec = (
                context.init.create_model_spec(dataset.classes, config) if context.init else None
            )
            model_spec = model_spec or load_model_spec(
                config.model, config.image_size, len(dataset.classes), config.ocr_language
            )
            if language := model_spec.architecture.get("ocr_language"):
                require_tesseract(language)
                if context.config.deliver == "cascade":
                    raise InputError(
                        f"{config.model} has a text input, which a cascade does not support."
                    )
        if context.unlabeled is not None and _can_train_on_unlabeled(context.config, dataset):
            unlabeled = load_unreviewed_pages(context.unlabeled, dataset, mapper=context.ray.mapper)
        if unlabeled is not None:
            log_unlabeled_pages(unlabeled)
        images = load_images(dataset, context.config.measurer, context.ray)
        return cls(context, dataset, model_spec, unlabeled, images is not dataset.pixels)

    def load_inputs(self) -> TrainingInputs:
        """Return the labeled and then the unlabeled pages, at the size that the model needs."""
        if self.model_spec is None:
            raise InputError(f"--model {PROBE_MODEL} has no training, so it has no schedules.")
        context, dataset, unlabeled = self.context, self.dataset, self.unlabeled
        image_size = get_stored_image_size(context.config.classifier.image_size)
        if image_size != DEFAULT_IMAGE_SIZE:
            dataset = context.reload_dataset(dataset, image_size=image_size)
            if context.unlabeled is not None and unlabeled is not None:
                unlabeled = load_unreviewed_pages(
                    context.unlabeled,
                    self.dataset,
                    image_size=image_size,
                    mapper=context.ray.mapper,
                )
        pages, words = _append_pages(dataset, unlabeled), None
        if language := self.model_spec.architecture.get("ocr_language"):
            # Tesseract runs in subprocesses, so threads are enough to use every core.
            mapper = context.ray.mapper if context.ray.on_cluster else map_threads
            words = load_or_extract_words(pages, language, mapper)
        if self.color and context.config.classifier.pretrained:
            images = load_images(pages, context.config.measurer, context.ray)
            return TrainingInputs(images, self.model_spec, words)
        return TrainingInputs(pages.pixels, self.model_spec, words)

    def load_cascade_images(self) -> ShardedArray | ColorPixels:
        """Return the labeled pages as `predict` decodes them for a cascade or a probe."""
        image_size = get_stored_image_size(self.context.config.classifier.image_size)
        dataset = self.dataset
        if self.model_spec is not None and image_size != DEFAULT_IMAGE_SIZE:
            dataset = self.context.reload_dataset(dataset, image_size=image_size)
        return load_images(dataset, self.context.config.measurer, self.context.ray)

    def create_jobs(
        self,
        scored: ScoredDataset,
        config: RunConfig,
        policy: Policy,
        schedules: Sequence[ScheduleName],
    ) -> list[TrainingJob]:
        """Return a job for each of `schedules`, which trains `config.classifier` on `scored`."""
        featurized, teacher = scored.featurized, scored.components.probe
        test_indices = scored.dataset.get_split_indices("test")
        job = TrainingJob(
            splits=(featurized.train_indices, featurized.val_indices, test_indices),
            labels=featurized.labels,
            classes=scored.dataset.classes,
            ranking=scored.ranking,
            config=config.classifier,
            schedule=config.schedule,
            pacing=config.pacing,
            policy=policy,
            seed=config.seed,
            leaked=scored.dataset.leaked[test_indices],
        )
        if not isinstance(teacher, Teacher) or set(schedules) == {"standard"}:
            return [replace(job, schedule=name) for name in schedules]
        features, rows = featurized.features, featurized.train_indices
        if self.unlabeled is not None:
            pages = _append_pages(self.dataset, self.unlabeled)
            features = extract_features(pages, config.measurer, self.context.ray, color=self.color)
            rows = np.append(rows, np.arange(len(self.dataset.keys), len(pages.keys)))
        targets = TeacherTargets.from_teacher(
            teacher, scored.ranking.labels, features.select_rows(rows).embeddings, config.classifier
        )
        taught_job = job.with_teacher_targets(targets, rows)
        return [
            replace(job if name == "standard" else taught_job, schedule=name) for name in schedules
        ]

    def build_fit_inputs(self, policy: Policy | None) -> dict[str, dict[str, Any]]:
        """Return the `fit` step of `run.json`. `policy` is None while it is not trained yet."""
        init = self.context.init
        init_digest = init.hash_student() if init else None
        return build_fit_inputs(self.context.config, policy, self.get_unlabeled_keys(), init_digest)

    def write_seen_pages(self, directory: Directory, splits: Sequence[str]) -> None:
        """Record the pages of `splits`, the unlabeled ones, and those of the initial weights."""
        keys = self.dataset.keys[self.dataset.table["split"].isin(splits).to_numpy()]
        if self.unlabeled is not None:
            keys = np.append(keys, self.unlabeled.keys)
        init = self.context.init
        write_seen_pages(directory, keys, init=init.model_file if init and init.student else None)

    def get_unlabeled_keys(self) -> NDArray[np.object_] | None:
        """Return the content keys of the unlabeled pages, which `run.json` records."""
        return None if self.unlabeled is None else self.unlabeled.keys


def _can_train_on_unlabeled(config: RunConfig, dataset: Dataset) -> bool:
    """Return whether a student learns from the teacher, which unlabeled pages need.

    If not, raise `InputError`, unless `--corrections` has added some of those pages to `dataset`.
    """
    model, measurer = config.classifier.model, config.measurer.name
    if config.schedule != "standard" and model != PROBE_MODEL and measurer == "teacher":
        return True
    if dataset.uncorrected is not None and set(dataset.keys) - set(dataset.uncorrected.keys):
        return False
    if config.schedule == "standard":
        raise InputError("--unlabeled needs the teacher, which `standard` does not use.")
    raise InputError(
        f"--unlabeled needs a student and its teacher, but the model is {model} and the measurer "
        f"is {measurer}."
    )


def _append_pages(dataset: Dataset, unlabeled: UnlabeledPages | None) -> Dataset:
    """Return `dataset` with the pixels and files of `unlabeled` after its own."""
    if unlabeled is None:
        return dataset
    keys = np.append(dataset.keys, unlabeled.keys)
    return replace(
        dataset,
        table=pd.concat([dataset.table, unlabeled.table], ignore_index=True),
        keys=keys,
        pixels=PageCache(get_key_image_size(keys[0])).get_column("pixels", list(keys)),
        files=dataset.files | unlabeled.files,
    )
