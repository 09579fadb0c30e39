import os
import time

import numpy as np
import pytest

from ticrl.storage.directory import Directory
from ticrl.storage.shards import ShardStore


def test_rows_are_read_by_key_across_shards(tmp_path):
    values = np.random.default_rng(0).integers(0, 255, (7, 3, 3), dtype=np.uint8)
    keys = np.array(list("abcdefg"))
    ShardStore(Directory(tmp_path)).add(keys[:4], {"pixels": values[:4]})
    ShardStore(Directory(tmp_path)).add(keys[3:], {"pixels": values[3:]})

    indices = np.array([6, 0, 3, 3, 5])
    column = ShardStore(Directory(tmp_path)).get_column("pixels", keys[indices])

    np.testing.assert_array_equal(column[:], values[indices])
    np.testing.assert_array_equal(column.select_rows(np.array([4, 1]))[:], values[[5, 0]])
    assert column[np.array([], dtype=int)].shape == (0, 3, 3)


def test_find_missing_returns_first_index_of_each_missing_key(tmp_path):
    store = ShardStore(Directory(tmp_path))
    assert store.find_missing(["a", "a"]).tolist() == [0]
    store.add(["a"], {"value": np.zeros((1, 1))})
    assert store.find_missing(["b", "a", "b", "c"]).tolist() == [0, 3]
    with pytest.raises(KeyError):
        store.get_column("value", ["b"])


def add_shard(directory, seed):
    """Add one shard with the key `str(seed)`. Return its values and its path."""
    existing_paths = set(directory.local.glob("*.arrow"))
    values = np.random.default_rng(seed).integers(1, 256, (1, 4096), dtype=np.uint8)
    ShardStore(directory).add([str(seed)], {"value": values})
    (path,) = set(directory.local.glob("*.arrow")) - existing_paths
    return values, path


@pytest.mark.parametrize("seed", range(1, 5))
@pytest.mark.parametrize("corruption", ["zeroed", "truncated", "empty", "bit flip"])
def test_corrupt_shard_is_rebuilt(tmp_path, corruption, seed, capsys):
    directory = Directory(tmp_path)
    add_shard(directory, 0)
    values, path = add_shard(directory, seed)
    content = bytearray(path.read_bytes())
    offset = np.random.default_rng(seed).integers(len(content))
    match corruption:
        case "zeroed":
            content[offset:] = bytes(len(content) - offset)
        case "truncated" | "empty":
            del content[offset if corruption == "truncated" else 0 :]
        case "bit flip":
            content[offset] ^= 1
    path.write_bytes(content)

    assert ShardStore(directory).find_missing(["0", str(seed)]).tolist() == [1]
    assert "is corrupt" in capsys.readouterr().err
    add_shard(directory, seed)
    np.testing.assert_array_equal(ShardStore(directory).get_column("value", [str(seed)])[:], values)


def test_corrupt_remote_shard_is_removed(s3_bucket, switch_machine):
    _, path = add_shard(Directory(s3_bucket), 0)
    Directory(s3_bucket).write_bytes(path.name, path.read_bytes()[:-1])
    switch_machine("second")
    assert ShardStore(Directory(s3_bucket)).find_missing(["0"]).tolist() == [0]
    Directory(s3_bucket).sync_from_remote()
    assert not Directory(s3_bucket).has_file(path.name)


def test_shard_without_checksum_is_ignored_and_kept(tmp_path):
    _, path = add_shard(Directory(tmp_path), 0)
    renamed_path = path.rename(tmp_path / f"{'0' * 32}.arrow")
    assert ShardStore(Directory(tmp_path)).find_missing(["0"]).tolist() == [0]
    assert renamed_path.exists()


def test_unchanged_shard_is_hashed_again_only_after_a_week(tmp_path, monkeypatch):
    _, path = add_shard(Directory(tmp_path), 0)
    monkeypatch.delattr("hashlib.file_digest")
    assert not len(ShardStore(Directory(tmp_path)).find_missing(["0"]))

    os.utime(tmp_path / ".verified" / path.name, (time.time() - 8 * 24 * 3600,) * 2)
    with pytest.raises(AttributeError, match="file_digest"):
        ShardStore(Directory(tmp_path))
