import shutil
import stat
from contextlib import contextmanager

import numpy as np
import pytest

from ticrl.errors import InputError
from ticrl.storage.cache import (
    clear_cache,
    get_cache_directory,
    load_or_compute_array,
    validate_cache,
)
from ticrl.storage.directory import Directory
from ticrl.storage.shards import ShardStore


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch, switch_machine):
    switch_machine("machine")
    monkeypatch.setenv("TICRL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/store"


def test_cache_is_private_after_clear_during_run(cache_root):
    store = ShardStore(get_cache_directory("pages") / "nested")
    store.add(["a"], {"value": np.array([[1]])})
    clear_cache()
    assert not cache_root.exists()
    store.add(["b"], {"value": np.array([[2]])})

    assert stat.S_IMODE(cache_root.stat().st_mode) == 0o700
    assert store.get_column("value", ["a", "b"])[:].tolist() == [[1], [2]]


def test_mode_of_existing_cache_is_corrected(cache_root):
    cache_root.mkdir(parents=True)
    cache_root.chmod(0o755)
    ShardStore(get_cache_directory("pages"))
    assert stat.S_IMODE(cache_root.stat().st_mode) == 0o700


def test_shard_survives_clear_during_write(cache_root, monkeypatch):
    atomic_write = Directory.atomic_write

    @contextmanager
    def write_and_clear(directory, name):
        with atomic_write(directory, name) as path:
            yield path
            shutil.rmtree(cache_root)

    monkeypatch.setattr(Directory, "atomic_write", write_and_clear)
    store = ShardStore(get_cache_directory("pages"))
    store.add(["a"], {"value": np.array([[1]])})
    assert store.get_column("value", ["a"])[:].tolist() == [[1]]


@pytest.mark.parametrize(
    "template", ["{}/file", "{}/caf\udce9", "nonsense://cache", "s3://misspelled/cache"], ids=ascii
)
@pytest.mark.usefixtures("s3_bucket")
def test_unusable_cache_is_rejected(tmp_path, monkeypatch, template):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TICRL_CACHE", template.format(tmp_path))
    with pytest.raises(InputError, match="Set TICRL_CACHE"):
        validate_cache()


def test_array_is_computed_again_only_if_corrupt(cache_root):
    def load_array(value):
        return load_or_compute_array("groups", "key", lambda: np.full((2, 3), value)).tolist()

    assert load_array(1) == load_array(2) == [[1] * 3] * 2
    next(cache_root.glob("groups/key/*.arrow")).write_bytes(b"")
    assert load_array(3) == [[3] * 3] * 2
