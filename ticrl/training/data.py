"""The trainer's datasets, and the transfer of batches to the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ticrl.data.color import ColorPixels
from ticrl.data.transforms import resize_images
from ticrl.models.spec import ArraySource, ModelSpec
from ticrl.models.tokenizer import TokenizedPages, Tokenizer
from ticrl.storage.shards import ShardedArray
from ticrl.training.distillation import TeacherTargets

_MAX_IN_MEMORY_BYTES = 1 << 30
_MAX_GPU_MEMORY_FRACTION = 0.25
_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class ArrayDataset:
    """Labeled samples that are indexed in batches."""

    inputs: ArraySource
    """uint8 images, or embeddings."""
    labels: NDArray[np.int64]
    tokens: ArraySource | None = None
    """The OCR tokens, for a model with text input."""

    def __len__(self) -> int:
        return len(self.labels)

    def select_rows(self, indices: NDArray[np.intp]) -> "ArrayDataset":
        """Load the samples at `indices` into memory."""
        tokens = None if self.tokens is None else self.tokens[indices]
        return ArrayDataset(self.inputs[indices], self.labels[indices], tokens)


@dataclass(frozen=True)
class ClassificationTask:
    """The data that a `Trainer` can access. It excludes the test split."""

    train: ArrayDataset
    val: ArrayDataset
    num_classes: int
    model_spec: ModelSpec | None = None
    """The initial model. If None, each trainer loads it from the files of `config.model`."""
    targets: TeacherTargets | None = None
    """They replace the labels of `train` in the loss."""
    unlabeled_count: int = 0
    """How many samples of `train` have the teacher's label. They do not add to the budget."""


@dataclass(frozen=True)
class ResizedImages:
    """A view of `source` that resizes the images to `image_size` on each read."""

    source: ArraySource
    image_size: int

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, indices: NDArray[np.integer] | slice) -> NDArray[Any]:
        return resize_images(self.source[indices], self.image_size)

    def load_all(self) -> NDArray[np.uint8]:
        """Return all resized images as one array."""
        images = np.empty((len(self), *self[:1].shape[1:]), np.uint8)
        for start in range(0, len(self), _CHUNK_SIZE):
            images[start : start + _CHUNK_SIZE] = self[start : start + _CHUNK_SIZE]
        return images

    def load_if_small(self) -> ArraySource:
        """Return `load_all()` if it needs at most 1 GiB, and else this view."""
        return self.load_all() if len(self) * self[:1].nbytes <= _MAX_IN_MEMORY_BYTES else self


@dataclass(frozen=True)
class TrainingInputs:
    """The large inputs of a `TrainingJob`. Many jobs can share one instance."""

    pixels: ShardedArray | ColorPixels
    model_spec: ModelSpec
    words: ShardedArray | None = None
    """The OCR results, for a model with text input."""

    @property
    def color(self) -> bool:
        """Whether the images are RGB."""
        return self.pixels[:1].ndim == 4

    def create_dataset(
        self, indices: NDArray[np.intp], labels: NDArray[np.int64], image_size: int
    ) -> ArrayDataset:
        """Create the dataset of the pages at `indices`. `labels` are those of all pages."""
        images = ResizedImages(self.pixels.select_rows(indices), image_size).load_if_small()
        if self.words is None:
            return ArrayDataset(images, labels[indices])
        tokens = TokenizedPages(self.words.select_rows(indices), self._tokenizer)
        return ArrayDataset(images, labels[indices], tokens)

    def materialize(
        self, image_size: int, store_array: Callable[[ArraySource], ShardedArray]
    ) -> "TrainingInputs":
        """Return a copy for workers, without the cache's other pages, made by `store_array`."""
        pixels = store_array(ResizedImages(self.pixels, image_size))
        words = None if self.words is None else store_array(self.words)
        return replace(self, pixels=pixels, words=words)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model_spec.architecture)


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Convert `array` to a tensor on `device`. On a CPU, a writable array is not copied."""
    tensor = torch.from_numpy(np.require(array, requirements="W"))
    # A copy from pinned memory does not wait for the kernels that are already queued.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def preload_to_gpu(inputs: ArraySource, device: torch.device) -> Tensor | None:
    """Copy all `inputs` to `device`, which saves a transfer per batch.

    Return None if `device` is not a GPU, or if they need more than 25% of its free memory.
    """
    if device.type != "cuda":
        return None
    sample = inputs[:1]
    free_bytes, _ = torch.cuda.mem_get_info(device)
    if len(inputs) * sample.nbytes > _MAX_GPU_MEMORY_FRACTION * free_bytes:
        return None
    tensor = to_device(sample, device).new_empty(len(inputs), *sample.shape[1:])
    for start in range(0, len(inputs), _CHUNK_SIZE):
        tensor[start : start + _CHUNK_SIZE] = to_device(inputs[start : start + _CHUNK_SIZE], device)
    return tensor
