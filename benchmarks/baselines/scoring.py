"""Compute the paper's difficulty features.

Usage: python -m benchmarks.baselines.scoring DATA OUTPUT.npy
"""

import json
import sys
import time

import cv2
import numpy as np
import timm
import torch
from numpy.typing import NDArray
from PIL import Image
from skimage.feature import graycomatrix, graycoprops, hog
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import normalize, to_tensor

from benchmarks.baselines.data import DEVICE, LOADER_OPTIONS

_GLCM_ANGLES = [0, np.pi / 4, np.pi / 2, 3 * np.pi / 4]


def preprocess_image(image: Image.Image) -> tuple[torch.Tensor, NDArray[np.float64]]:
    """Return the normalized RGB tensor of `image`, and its four pixel features."""
    resized = image.convert("L").resize((224, 224), Image.Resampling.BOX)
    pixels = np.array(resized)
    glcm = graycomatrix(pixels, [1], _GLCM_ANGLES, normed=True, symmetric=True)
    features = [np.count_nonzero(cv2.Canny(pixels, 100, 200)), hog(pixels).mean()]
    features += [graycoprops(glcm, name).mean() for name in ("contrast", "homogeneity")]
    rgb = to_tensor(resized.convert("RGB"))
    return normalize(rgb, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), np.array(features)


@torch.inference_mode()
def compute_features(
    data: str, similarity_encoder: torch.nn.Module, loss_encoder: torch.nn.Module
) -> torch.Tensor:
    """Return the five features and the loss of each page in the directory `data`."""
    dataset, batches = ImageFolder(data, preprocess_image, loader=Image.open), []
    encoders = [encoder.to(DEVICE).eval() for encoder in (similarity_encoder, loss_encoder)]
    batch_size = 16 if DEVICE.type == "cpu" else 64
    for (images, features), _ in DataLoader(dataset, batch_size, **LOADER_OPTIONS):
        images = images.to(DEVICE)
        batches.append((features, *(encoder(images).cpu() for encoder in encoders)))
    features, embeddings, loss_embeddings = map(torch.cat, zip(*batches, strict=True))
    labels = torch.tensor(dataset.targets)
    logits = torch.nn.Linear(loss_embeddings.shape[1], len(dataset.classes))(loss_embeddings)
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    class_means = torch.stack([embeddings[labels == label].mean(0) for label in labels.unique()])
    similarity = torch.cosine_similarity(embeddings, class_means[labels])
    return torch.column_stack([features, similarity, losses])


def main(data: str, output_path: str) -> None:
    """Save the features to `output_path`, and print the elapsed time as JSON."""
    names = "resnet50.a1_in1k", "resnet18.a1_in1k"
    encoders = [timm.create_model(name, pretrained=True, num_classes=0) for name in names]
    start_time = time.perf_counter()
    np.save(output_path, compute_features(data, *encoders).numpy())
    print(json.dumps({"seconds": time.perf_counter() - start_time}))


if __name__ == "__main__":
    main(*sys.argv[1:])
