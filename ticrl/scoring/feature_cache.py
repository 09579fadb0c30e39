"""Pixel features and embeddings. They depend on no label or seed, so they are cached by content.

Each encoder has its own cache, as do the pixel features, so a new encoder invalidates nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ticrl.console import show_progress
from ticrl.data.color import ColorPixels
from ticrl.data.page_cache import DECODER_VERSION
from ticrl.models.encoders import EncoderConfig
from ticrl.models.spec import ArraySource
from ticrl.scoring.config import PROBE_EMBEDDING
from ticrl.storage.cache import get_cache_directory
from ticrl.storage.shards import ShardedArray, ShardStore

if TYPE_CHECKING:
    from ticrl.scoring.trusted_labels import TrustedLabels

PIXEL_FEATURES_COLUMN = "pixel_features"
# Increment when the definition of a pixel feature changes, to invalidate cached values.
_PIXEL_FEATURES_VERSION = 1
_ROWS_PER_CHUNK = 8192


@dataclass(frozen=True)
class FeatureRequest:
    """The columns that an extractor must compute."""

    encoder_configs: tuple[EncoderConfig, ...]
    include_pixel_features: bool = True


FeatureBatch = tuple[NDArray[np.intp], dict[str, NDArray[Any]]]
"""Indices into the images that were passed to an extractor, and their columns by name."""
ExtractFunction = Callable[[FeatureRequest, ArraySource], Iterator[FeatureBatch]]


@dataclass(frozen=True)
class PageFeatures:
    """The pixel features and the embeddings, with one row per page."""

    pixel_features: ShardedArray
    embeddings: Mapping[str, ShardedArray]
    """By `EncoderOutput.name`."""

    def get_primary_embeddings(self) -> ShardedArray:
        """Return the embedding `PROBE_EMBEDDING`, or the first one of an encoder with several."""
        return self.embeddings.get(PROBE_EMBEDDING, next(iter(self.embeddings.values())))

    def select_rows(self, indices: NDArray[np.integer]) -> "PageFeatures":
        """Return a view of the rows `indices`, without reading them."""
        embeddings = {name: array.select_rows(indices) for name, array in self.embeddings.items()}
        return PageFeatures(self.pixel_features.select_rows(indices), embeddings)


@dataclass(frozen=True)
class FeaturizedDataset:
    """Images with their features and labels, and the indices of the train and val splits."""

    pixels: ShardedArray
    features: PageFeatures
    labels: NDArray[np.int64]
    num_classes: int
    train_indices: NDArray[np.intp]
    val_indices: NDArray[np.intp]
    trusted: "TrustedLabels | None" = None
    """None without corrections."""

    def select_trusted(self, indices: NDArray[np.intp]) -> "TrustedLabels | None":
        """Return the rows `indices` of `trusted`."""
        return None if self.trusted is None else self.trusted.select_rows(indices)


class _FeatureCache:
    """The cache of one encoder, or of the pixel features if `encoder_config` is None."""

    def __init__(self, encoder_config: EncoderConfig | None) -> None:
        self.encoder_config = encoder_config
        if encoder_config is None:
            name = f"pixel-features-{_PIXEL_FEATURES_VERSION}"
            self.column_names = [PIXEL_FEATURES_COLUMN]
        else:
            name = f"embeddings-{encoder_config.compute_cache_key()}"
            self.column_names = [output.name for output in encoder_config.outputs]
        self.store = ShardStore(get_cache_directory(f"{name}-{DECODER_VERSION}"))


def load_or_extract_features(
    keys: NDArray[Any],
    pixels: ShardedArray | ColorPixels,
    encoder_configs: Sequence[EncoderConfig],
    extract: ExtractFunction,
) -> PageFeatures:
    """Return the features of the pages with the content `keys`. Call `extract` for cache misses."""
    if isinstance(pixels, ColorPixels):
        # A page without color has the same features in every dataset.
        keys = np.where(pixels.rgb_indices >= 0, keys + "-rgb", keys)
    caches = [_FeatureCache(config) for config in (*encoder_configs, None)]
    column_names = [name for cache in caches for name in cache.column_names]
    if len(set(column_names)) < len(column_names):
        raise ValueError(f"Encoder output names must be unique, got {column_names}.")

    # Caches with the same misses share one pass over the images, which on Ray is one job.
    caches_by_misses: dict[bytes, list[_FeatureCache]] = defaultdict(list)
    for cache in caches:
        if len(missing := cache.store.find_missing(keys)):
            caches_by_misses[missing.tobytes()].append(cache)
    for missing_bytes, group in caches_by_misses.items():
        missing = np.frombuffer(missing_bytes, np.intp)
        _fill_caches(group, keys[missing], pixels.select_rows(missing), extract)

    columns = {
        name: cache.store.get_column(name, keys) for cache in caches for name in cache.column_names
    }
    return PageFeatures(columns.pop(PIXEL_FEATURES_COLUMN), columns)


def iter_chunks(
    array: ArraySource, row_count: int = _ROWS_PER_CHUNK
) -> Iterator[tuple[slice, NDArray[np.float32]]]:
    """Yield (row slice, float32 copy of those rows), so that memory use is bounded."""
    for start in range(0, len(array), row_count):
        rows = slice(start, start + row_count)
        yield rows, array[rows].astype(np.float32)


def _fill_caches(
    caches: Sequence[_FeatureCache],
    keys: NDArray[Any],
    pixels: ArraySource,
    extract: ExtractFunction,
) -> None:
    request = FeatureRequest(
        tuple(cache.encoder_config for cache in caches if cache.encoder_config),
        include_pixel_features=any(cache.encoder_config is None for cache in caches),
    )
    with show_progress("Extracting features", len(keys)) as advance:
        for indices, columns in extract(request, pixels):
            for cache in caches:
                cache.store.add(keys[indices], {name: columns[name] for name in cache.column_names})
            advance(len(indices))
