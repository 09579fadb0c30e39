"""The temporary directory of a benchmark, and its datasets, made from real or synthetic scans."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from benchmarks.timing import ProcessResult, run_python
from ticrl.data.label_noise import inject_label_noise
from ticrl.data.synthetic import generate_pages
from ticrl.data.transforms import DEFAULT_IMAGE_SIZE

_LONG_EDGE_PIXELS = 1000
_MAX_SYNTHETIC_PAGES = 2500
_STRIPS_PER_PAGE = 4


@dataclass(frozen=True)
class Workspace:
    """Creates datasets of `page_count` pages under `root`, and runs TiCRL on them."""

    source: Path | None
    """A directory with one subdirectory of scans per class. None selects synthetic pages."""
    page_count: int
    root: Path

    @property
    def shared_cache(self) -> Path:
        """The TiCRL cache that all cases with this `page_count` use by default."""
        return self.root / "cache"

    def create_directory(self) -> Path:
        """Return a new empty directory under `root`."""
        self.root.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self.root))

    def run_ticrl(self, *arguments: object, cache: Path | None = None) -> ProcessResult:
        """Run the `ticrl` command with `cache`, which defaults to `shared_cache`."""
        return run_python("-m", "ticrl", *arguments, cache=cache or self.shared_cache)

    def prepare_full_size_dataset(self) -> Path:
        """Return a directory of JPEGs by class, at the resolution of RVL-CDIP."""
        if not (directory := self.root / "full-size").exists():
            paths = self._list_source_images()
            for index in range(self.page_count):
                path = paths[index * len(paths) // self.page_count]
                image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
                scale = _LONG_EDGE_PIXELS / max(image.shape)
                image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
                _save_jpeg(image, directory / path.parent.name / f"{index}.jpg")
        return directory

    def prepare_mosaic_dataset(self) -> Path:
        """Return a directory of small pages, each stacked from strips of same-class scans.

        This yields many more distinct pages than `source` holds.
        """
        if not (directory := self.root / "mosaic").exists():
            paths, rng = pd.Series(self._list_source_images()), np.random.default_rng(0)
            paths_by_class = paths.groupby([path.parent.name for path in paths])
            shape = DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE
            for class_index, (label, class_paths) in enumerate(paths_by_class):
                originals = (cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in class_paths)
                images = np.stack([cv2.resize(image, shape) for image in originals])
                strips = images.reshape(len(images), _STRIPS_PER_PAGE, -1, DEFAULT_IMAGE_SIZE)
                for index in range(class_index, self.page_count, len(paths_by_class)):
                    image_indices = rng.integers(len(images), size=_STRIPS_PER_PAGE)
                    mosaic = np.concatenate(strips[image_indices, range(_STRIPS_PER_PAGE)])
                    _save_jpeg(mosaic, directory / label / f"{index}.jpg")
        return directory

    def write_label_table(self, label_noise: float = 0.0) -> Path:
        """Write a CSV of the full-size dataset, split 64:16:20, and return its path.

        The fraction `label_noise` of the train and val labels is flipped.
        """
        paths, rng = sorted(self.prepare_full_size_dataset().glob("*/*")), np.random.default_rng(0)
        labels, classes = pd.factorize(pd.Series([path.parent.name for path in paths]))
        quantiles = pd.Series(rng.random(len(paths))).groupby(labels).rank(pct=True)
        split = pd.cut(quantiles, [0, 0.64, 0.8, 1], labels=["train", "val", "test"])
        not_test = (split != "test").to_numpy()
        labels[not_test] = inject_label_noise(labels[not_test], label_noise, len(classes), rng)
        table_path = self.root / f"label-noise-{label_noise:g}.csv"
        table = pd.DataFrame({"path": paths, "label": classes[labels], "split": split})
        table.to_csv(table_path, index=False)
        return table_path

    def _list_source_images(self) -> list[Path]:
        directory = self.source or self.root / "synthetic"
        if not (self.source or directory.exists()):
            page_count = min(self.page_count, _MAX_SYNTHETIC_PAGES)
            generate_pages(directory, page_count=page_count, label_noise=0)
        return sorted(directory.glob("*/*"))


def _save_jpeg(image: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), image, [cv2.IMWRITE_JPEG_QUALITY, 75])
