import os
import pickle
import shutil
import stat

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.decoding import decode_file
from ticrl.data import hashing, page_cache
from ticrl.data.dataset import load_dataset
from ticrl.errors import InputError
from ticrl.storage.cache import get_cache_root


@pytest.fixture
def no_min_file_age(monkeypatch):
    """Cache the hashing of files of any age."""
    monkeypatch.setattr(hashing, "_MIN_FILE_AGE_NS", -(10**9))


def test_only_new_content_is_decoded(data_directory, save_pages, recording_mapper):
    load_dataset(data_directory)
    (data_directory / "a").rename(data_directory / "renamed")
    shutil.copy(data_directory / "b/0.png", data_directory / "b/copy.png")
    new = save_pages("data/b/new.png")
    assert len(load_dataset(data_directory, mapper=recording_mapper).table) == 12
    assert [task.source for task in recording_mapper.tasks] == [str(new)]
    assert stat.S_IMODE(get_cache_root().local.stat().st_mode) == 0o700


def test_second_load_opens_no_file(data_directory, no_min_file_age, monkeypatch, recording_mapper):
    first = load_dataset(data_directory)
    monkeypatch.delattr(hashing, "open_local_copy")
    np.testing.assert_array_equal(
        load_dataset(data_directory, mapper=recording_mapper).pixels[:], first.pixels[:]
    )
    assert recording_mapper.tasks == []


@pytest.mark.parametrize("as_uri", [False, True])
def test_change_with_equal_size_and_mtime_is_detected(
    data_directory, save_pages, no_min_file_age, as_uri
):
    source = data_directory.as_uri() if as_uri else data_directory
    before = save_pages("data/b/z.tif").stat()
    old = load_dataset(source)
    path = save_pages("data/b/z.tif")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    new = load_dataset(source)
    assert path.stat().st_size == before.st_size
    assert (new.keys != old.keys).tolist() == [False] * 10 + [True]
    np.testing.assert_array_equal(new.pixels[10:], decode_file(str(path), 224))


def test_decoder_version_invalidates_cache_and_keeps_keys(
    data_directory, monkeypatch, recording_mapper
):
    old = load_dataset(data_directory)
    monkeypatch.setattr(page_cache, "DECODER_VERSION", page_cache.DECODER_VERSION + 1)
    assert load_dataset(data_directory, mapper=recording_mapper).keys.tolist() == old.keys.tolist()
    assert old.keys[0] == hashing.hash_content(data_directory / "a/0.png") + "-1-224-1"
    assert len(recording_mapper.tasks) == 10


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.binary(max_size=2), st.integers(1, 120), st.integers(1, 120))))
def test_page_key_is_unique_per_content_page_and_image_size(pages):
    keys = {
        page_cache.build_page_key(hashing.hash_content(content), *rest) for content, *rest in pages
    }
    assert len(keys) == len(set(pages))


def test_interrupted_load_resumes_at_missing_chunks(data_directory, save_pages, recording_mapper):
    path = save_pages("data/b/z.tif", *(np.full((8, 8), gray, np.uint8) for gray in range(140)))

    def map_until_interrupted(function, batches):
        yield pickle.loads(pickle.dumps(function))(pickle.loads(pickle.dumps(batches[0])))
        if len(batches) > 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load_dataset(data_directory, mapper=map_until_interrupted)
    dataset = load_dataset(data_directory, mapper=recording_mapper)
    assert [task.page_indices for task in recording_mapper.tasks] == [
        range(68, 132),
        range(132, 140),
    ]
    np.testing.assert_array_equal(dataset.pixels[10:], decode_file(str(path), 224))


def test_file_with_corrupt_late_page_is_skipped_entirely(data_directory, save_pages, draw_page):
    path = save_pages("data/b/z.tif", *(draw_page() for _ in range(6)))
    path.write_bytes(path.read_bytes()[:-20_000])
    for _ in range(2):
        dataset = load_dataset(data_directory)
        assert (len(dataset.table), dataset.skipped["path"].tolist()) == (10, ["b/z.tif"])


@pytest.mark.parametrize(
    ("modify_file", "message"),
    [
        (lambda path: path.unlink(), r"A worker cannot read .*a/0\.png"),
        (lambda path: path.write_bytes(b"other"), r"a/0\.png changed while it was read"),
    ],
)
def test_file_mismatch_on_worker_raises(data_directory, modify_file, message):
    def map_after_modification(function, batches):
        modify_file(data_directory / "a/0.png")
        return map(function, batches)

    with pytest.raises(InputError, match=message):
        load_dataset(data_directory, mapper=map_after_modification)


def test_chunks_of_a_file_share_one_hash(save_pages, no_min_file_age, monkeypatch):
    path = save_pages("long.tif", *[np.full((8, 8), gray, np.uint8) for gray in range(6)])
    digest, hash_content, hashed_paths = hashing.hash_content(path), hashing.hash_content, []
    monkeypatch.setattr(
        hashing, "hash_content", lambda path: hashed_paths.append(path) or hash_content(path)
    )
    tasks = [page_cache.DecodeTask(digest, str(path), range(i, i + 1), 8, False) for i in range(6)]
    for task in tasks:
        page_cache.decode_batch([task])
    assert hashed_paths == [path]
    save_pages("long.tif")
    with pytest.raises(InputError, match="changed while it was read"):
        page_cache.decode_batch(tasks[:1])
