"""RGB pixels of a dataset. Only files with color are decoded and cached a second time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ticrl.data.page_cache import PageCache, get_content_key, get_key_image_size
from ticrl.data.readers.base import SourceFile
from ticrl.errors import InputError
from ticrl.parallel import Mapper, map_threads
from ticrl.storage.shards import ShardedArray
from ticrl.storage.uri import redact_uri


class CachedPages(Protocol):
    """Labeled or unlabeled pages in the page cache. The attributes are those of `Dataset`."""

    @property
    def keys(self) -> NDArray[np.object_]: ...

    @property
    def files(self) -> Mapping[str, SourceFile]: ...

    @property
    def pixels(self) -> ShardedArray: ...


@dataclass(frozen=True)
class ColorPixels:
    """A lazy [n, size, size, 3] array with the interface of `ShardedArray`."""

    gray: ShardedArray
    rgb: ShardedArray
    rgb_indices: NDArray[np.intp]
    """Each page's row in `rgb`, or -1 for a page without color."""

    def __len__(self) -> int:
        return len(self.gray)

    def __getitem__(self, indices: NDArray[np.integer] | slice) -> NDArray[np.uint8]:
        images = np.stack([self.gray[indices]] * 3, axis=-1)
        rgb_indices = self.rgb_indices[indices]
        images[rgb_indices >= 0] = self.rgb[rgb_indices[rgb_indices >= 0]]
        return images

    def select_rows(self, indices: NDArray[np.integer]) -> "ColorPixels":
        """Return a view of the rows at `indices`, without reading them."""
        return ColorPixels(self.gray.select_rows(indices), self.rgb, self.rgb_indices[indices])


def load_color_pixels(dataset: CachedPages, mapper: Mapper | None = None) -> ColorPixels | None:
    """Return every page of `dataset` in RGB, or None if no page has color."""
    keys = list(dataset.keys)
    if not keys:
        return None
    image_size = get_key_image_size(keys[0])
    has_color = PageCache(image_size).get_column("has_color", keys)[:].ravel().astype(bool)
    color_keys = [keys[index] for index in np.flatnonzero(has_color)]
    if not color_keys:
        return None
    cache = PageCache(image_size, color=True)
    files = {digest: dataset.files[digest] for digest in map(get_content_key, color_keys)}
    _, failures = cache.add_files(files, mapper or map_threads)
    if failure := next(iter(failures.values()), None):
        location = redact_uri(files[failure.digest].location)
        raise InputError(f"Cannot read {location} in color: {failure.reason}.")
    rgb_indices = np.where(has_color, has_color.cumsum() - 1, -1)
    return ColorPixels(dataset.pixels, cache.get_column("pixels", color_keys), rgb_indices)
