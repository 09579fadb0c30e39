"""Adapters that give aucurriculum the same images and models as the baselines."""

import torch
from autrainer.datasets.utils import AbstractFileHandler
from autrainer.models import AbstractModel
from torchvision.transforms import RandomCrop

from benchmarks.baselines.data import load_image
from benchmarks.baselines.models import MAX_SHIFT_FRACTION, create_model


class ImageFileHandler(AbstractFileHandler):
    """Loads a page as a uint8 tensor of shape [image_size, image_size]."""

    def __init__(self, image_size: int) -> None:
        self.image_size = image_size

    def load(self, file: str) -> torch.Tensor:
        return load_image(file, self.image_size)

    def save(self, file: str, data: torch.Tensor) -> None:
        raise NotImplementedError


class ModelAdapter(AbstractModel):
    """The baseline model `name`, with random translation in training mode."""

    def __init__(self, output_dim: int, name: str) -> None:
        super().__init__(output_dim)
        self.name, self.layers = name, create_model(name, output_dim)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.training:
            translate = RandomCrop(x.shape[1], round(MAX_SHIFT_FRACTION * x.shape[1]), fill=255)
            x = torch.stack([translate(image) for image in x])
        return self.layers(x)

    def embeddings(self, x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError
