"""A remote input is downloaded once, and skipped only if it does not exist."""

import math

import pytest

from ticrl.data.files import ReadErrorCode, list_relative_paths, open_local_copy
from ticrl.data.hashing import hash_content, hash_files
from ticrl.data.readers.base import SourceFile
from ticrl.errors import RemoteError
from ticrl.storage.cache import clear_cache
from ticrl.storage.directory import Directory


@pytest.fixture
def file(s3_bucket, monkeypatch, tmp_path):
    monkeypatch.setenv("TICRL_CACHE", str(tmp_path / "cache"))
    Directory(s3_bucket).write_bytes("page.gz", b"old")
    return SourceFile(f"{s3_bucket}/page.gz")


def read_file(file):
    with open_local_copy(file.location) as path:
        return path.read_bytes()


def test_missing_object_is_skipped(s3_bucket):
    (error,) = hash_files([SourceFile(f"{s3_bucket}/missing")]).values()
    assert error.code is ReadErrorCode.NOT_FOUND


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_temporary_error_is_retried(file, s3_traffic, method):
    s3_traffic.failure_counts = {method: 2}
    assert hash_files([file]) == {file: hash_content(b"old")}
    assert s3_traffic.failure_counts == {method: 0}


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("read", [read_file, lambda file: hash_files([file])])
def test_persistent_error_stops_the_command(file, s3_traffic, method, read):
    s3_traffic.failure_counts = {method: math.inf}
    with pytest.raises(RemoteError, match=r"Cannot read s3://.*/page\.gz"):
        read(file)


def test_listing_is_retried(file, s3_bucket, s3_traffic):
    s3_traffic.failure_counts = {"GET": 2}
    assert list_relative_paths(s3_bucket) == ["page.gz"]


def test_hashed_file_is_downloaded_again_only_if_changed(file, s3_bucket, s3_traffic):
    hash_files([file])
    assert [read_file(file) for _ in range(3)] == [b"old"] * 3
    assert s3_traffic.requests.count(("GET", file.location.removeprefix("s3:/"))) == 1

    Directory(s3_bucket).write_bytes("page.gz", b"new")
    assert read_file(file) == b"new"


def test_cleared_download_is_replaced(file):
    hash_files([file])
    clear_cache()
    assert read_file(file) == b"old"
