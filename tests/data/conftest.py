import itertools
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ticrl.data.synthetic import render_page
from ticrl.parallel import map_threads


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TICRL_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def real_data_directory():
    directory = Path(__file__).parents[3] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the public scans in ../shared/data")
    return directory


@pytest.fixture
def draw_page():
    """A function that renders a different synthetic page on each call."""
    seeds = itertools.count()

    def draw_page(class_name="letter"):
        return render_page(class_name, np.random.default_rng(next(seeds)))

    return draw_page


@pytest.fixture
def save_pages(tmp_path, draw_page):
    """A function that writes `pages`, or one new page, in the format of the suffix of `name`."""

    def save_pages(name, *pages, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        first, *rest = (
            Image.fromarray(page) if isinstance(page, np.ndarray) else page
            for page in pages or [draw_page()]
        )
        first.save(path, **options, **({"save_all": True, "append_images": rest} if rest else {}))
        return path

    return save_pages


@pytest.fixture
def data_directory(tmp_path, save_pages):
    """Class directories `a` and `b`, with files 0.png to 4.png."""
    for label, index in itertools.product("ab", range(5)):
        save_pages(f"data/{label}/{index}.png")
    return tmp_path / "data"


@pytest.fixture
def recording_mapper():
    """A mapper that records its tasks, and yields results in reverse order."""

    def mapper(function, batches):
        mapper.tasks += [task for batch in batches for task in batch]
        return map_threads(function, batches[::-1])

    mapper.tasks = []
    return mapper
