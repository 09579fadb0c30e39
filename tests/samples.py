"""Small synthetic inputs."""

import numpy as np

from ticrl.curriculum.base import DifficultyRanking
from ticrl.scoring.config import PROBE_EMBEDDING
from ticrl.scoring.difficulty import rank_within_classes
from ticrl.scoring.feature_cache import PageFeatures
from ticrl.storage.shards import ShardedArray
from ticrl.training.data import ArrayDataset, ClassificationTask


def create_clusters(sample_count=300, num_classes=3, embedding_dim=16, std=1.0, seed=0):
    """Return Gaussian embeddings around one centroid per class, and their labels."""
    labels = np.arange(sample_count) % num_classes
    centroids = np.random.default_rng(99).normal(size=(num_classes, embedding_dim))
    noise = std * np.random.default_rng(seed).normal(size=(sample_count, embedding_dim))
    return (centroids[labels] + noise).astype("f4"), labels


def create_page_features(embeddings, seed=0):
    pixel_features = np.random.default_rng(seed).random((len(embeddings), 4))
    return PageFeatures(
        ShardedArray.from_array(pixel_features),
        {PROBE_EMBEDDING: ShardedArray.from_array(embeddings)},
    )


def create_bar_images(count, num_classes=3, image_size=32, seed=0):
    """Return noisy images with a black bar whose vertical position is the class, and the labels."""
    labels = np.arange(count) % num_classes
    shape = (count, image_size, image_size)
    images = np.random.default_rng(seed).integers(180, 256, shape, dtype=np.uint8)
    for image, label in zip(images, labels, strict=True):
        top = (1 + 3 * label) * image_size // (3 * num_classes)
        image[top : top + image_size // 8] = 0
    return images, labels


def create_bar_task(train_size=96):
    train, val = create_bar_images(train_size), create_bar_images(30, seed=1)
    return ClassificationTask(ArrayDataset(*train), ArrayDataset(*val), 3)


def create_random_ranking(labels, label_noise=0.0):
    ranks = rank_within_classes(np.random.default_rng(0).random(len(labels)), labels)
    return DifficultyRanking(ranks, labels, label_noise)
