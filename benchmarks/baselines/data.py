"""Data loading and batched inference for the baselines."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks.baselines.models import BATCH_SIZE

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# With another start method, each worker would import torch again.
LOADER_OPTIONS = {"num_workers": os.cpu_count() or 1, "multiprocessing_context": "fork"}


def load_image(path: str, image_size: int) -> torch.Tensor:
    """Return the image at `path` as a grayscale uint8 tensor of shape [image_size, image_size]."""
    with Image.open(path) as image:
        resized = image.convert("L").resize((image_size, image_size), Image.Resampling.BOX)
    return torch.from_numpy(np.array(resized))


@dataclass
class ImageListDataset(Dataset):
    """Like torchvision's `ImageFolder`, for a list of files."""

    paths: Sequence[str]
    labels: Sequence[int]
    image_size: int
    transform: Callable[[torch.Tensor], torch.Tensor] = torch.asarray

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(load_image(self.paths[index], self.image_size)), self.labels[index]


@torch.inference_mode()
def compute_outputs(model: torch.nn.Module, paths: Sequence[str], image_size: int) -> torch.Tensor:
    """Return the output of `model` for each image in `paths`."""
    model.to(DEVICE).eval()
    dataset = ImageListDataset(paths, [0] * len(paths), image_size)
    loader = DataLoader(dataset, BATCH_SIZE, **LOADER_OPTIONS)
    return torch.cat([model(images.to(DEVICE)).cpu() for images, _ in loader])
