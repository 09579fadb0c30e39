import math
import os
import stat
import traceback

import numpy as np
import pytest
from pyarrow import fs

from ticrl.errors import InputError
from ticrl.storage.directory import Directory, download_to_cache, get_mirror_root
from ticrl.storage.shards import ShardStore
from ticrl.storage.uri import redact_uri


@pytest.fixture(params=["environment", "query", "file"])
def root(request, s3_bucket, s3_server, tmp_path):
    if request.param == "file":
        return (tmp_path / "shared").as_uri()
    if request.param == "query":
        options = f"endpoint_override={s3_server}&region=us-east-1"
        return f"{s3_bucket.replace('://', '://key:secret@')}/runs?{options}"
    return f"{s3_bucket}/runs/"


def read_files(directory):
    directory.sync_from_remote()
    return {path.name: path.read_text() for path in directory.local.iterdir()}


def test_sync_reflects_remote_writes_and_deletions(root, switch_machine):
    def open_run():
        return Directory(root) / "run #1?"

    switch_machine("first")
    open_run().write_text("kept 100%", "old")
    open_run().write_text("dropped", "x")
    switch_machine("second")
    assert read_files(open_run()) == {"kept 100%": "old", "dropped": "x"}
    open_run().write_text("kept 100%", "new")
    open_run().remove_file("dropped")
    open_run().remove_file("never there")
    switch_machine("first")
    assert read_files(open_run()) == {"kept 100%": "new"}
    assert open_run().local == Directory(root).local / "run #1?"
    assert stat.S_IMODE(get_mirror_root().stat().st_mode) == 0o700


def test_failed_remote_write_keeps_previous_file(root, switch_machine):
    Directory(root).write_text("result", "good")
    with pytest.raises(OSError, match="No space"), Directory(root).atomic_write("result") as path:
        path.write_text("partial")
        raise OSError("No space left on device")
    switch_machine("second")
    assert read_files(Directory(root)) == {"result": "good"}


def test_shards_are_shared_and_downloaded_once(s3_bucket, switch_machine):
    values = np.arange(12, dtype=np.uint8).reshape(3, 2, 2)
    ShardStore(Directory(s3_bucket)).add(["a", "b"], {"pixels": values[:2]})
    switch_machine("second")
    store = ShardStore(Directory(s3_bucket))
    assert store.find_missing(["a", "b", "c"]).tolist() == [2]
    store.add(["c"], {"pixels": values[2:]})
    files = {path: path.stat().st_ino for path in Directory(s3_bucket).local.iterdir()}

    column = ShardStore(Directory(s3_bucket)).get_column("pixels", ["c", "a"])

    np.testing.assert_array_equal(column[:], values[[2, 0]])
    assert {path: path.stat().st_ino for path in Directory(s3_bucket).local.iterdir()} == files


def test_download_to_cache_returns_current_content(root, switch_machine):
    location = (Directory(root) / "config.yaml").location
    for content in ("old", "new"):
        switch_machine("writer")
        Directory(root).write_text("config.yaml", content)
        switch_machine("reader")
        assert download_to_cache(location).read_text() == content


@pytest.mark.parametrize("name", ["missing", "subdirectory"])
def test_download_to_cache_requires_a_file(root, name):
    (Directory(root) / "subdirectory").write_text("file", "x")
    with pytest.raises(InputError, match=f"no file at .*/{name}"):
        download_to_cache((Directory(root) / name).location)


def test_failed_local_write_keeps_previous_file(tmp_path):
    directory = Directory(tmp_path)
    directory.write_text("result", "good")
    with pytest.raises(OSError, match="No space"), directory.atomic_write("result") as path:
        path.write_text("partial")
        raise OSError("No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["good"]


def test_no_directory_markers_are_written(s3_bucket):
    (Directory(s3_bucket) / "a/b").write_text("file", "x")
    (Directory(s3_bucket) / "c").create()
    filesystem, bucket = fs.FileSystem.from_uri(s3_bucket)
    assert [entry.base_name for entry in filesystem.get_file_info(fs.FileSelector(bucket))] == ["a"]


@pytest.mark.usefixtures("s3_bucket")
def test_missing_bucket_raises_and_is_not_created():
    directory = Directory("s3://misspelled/run")
    for operation in (
        directory.create,
        lambda: directory.write_text("file", "x"),
        directory.sync_from_remote,
    ):
        with pytest.raises(InputError, match="s3://misspelled/run"):
            operation()


@pytest.mark.parametrize(
    "uri_template",
    [
        "s3://key:{secret}@absent/run?endpoint_override={server}&region=us-east-1",
        "s3://key:{secret}/{secret}@absent/run?endpoint_override={server}&region=us-east-1",
        "s3://absent/run?endpoint_override={server}&region=us-east-1&token={secret}",
        "nonsense://key:{secret}@absent/run",
    ],
)
@pytest.mark.usefixtures("s3_bucket")
def test_errors_redact_credentials(uri_template, s3_server):
    uri = uri_template.format(secret="abc123" * 2, server=s3_server)
    with pytest.raises(InputError, match="://absent/run") as exc_info:
        Directory(uri).sync_from_remote()
    assert "abc123abc123" not in "".join(traceback.format_exception(exc_info.value))
    assert "abc123abc123" not in f"{Directory(uri)} {Directory(uri).local}"


def test_local_path_is_not_treated_as_uri(tmp_path):
    path = tmp_path / "a:b@c?d"
    assert redact_uri(path) == str(path)
    assert download_to_cache(path) == path


def test_uri_with_parent_reference_is_rejected():
    with pytest.raises(InputError, match="must not contain"):
        Directory("s3://bucket/%2E%2E/../x")


@pytest.mark.parametrize("prefix", ["", "file://"])
@pytest.mark.usefixtures("s3_bucket")
def test_owner_only_file_has_mode_600(tmp_path, prefix):
    directory = Directory(f"{prefix}{tmp_path}/run")
    directory.write_text("report.html", "old")
    directory.write_text("report.html", "new", owner_only=True)
    assert (tmp_path / "run/report.html").read_text() == "new"
    assert stat.S_IMODE((tmp_path / "run/report.html").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("file", "Not a directory"),
        ("file/run", "Not a directory"),
        ("loop/run", "symbolic links"),
        ("dangling/run", "No such file"),
        ("x" * 300, "too long"),
        ("caf\udce9", r"caf\\udce9: the path is not UTF-8"),
    ],
    ids=lambda value: ascii(value[:16]),
)
def test_unusable_directory_is_rejected(tmp_path, name, reason):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "dangling").symlink_to("missing")
    with pytest.raises(InputError, match=reason):
        Directory(tmp_path / name).validate_writable()


@pytest.mark.skipif(os.geteuid() == 0, reason="root ignores modes")
def test_read_only_directory_is_rejected(tmp_path):
    tmp_path.chmod(0o500)
    for operation in (
        Directory(tmp_path / "run").validate_writable,
        lambda: Directory(tmp_path).write_text("file", "x"),
    ):
        with pytest.raises(InputError, match="Permission denied"):
            operation()


def test_validation_leaves_no_file(tmp_path, s3_bucket):
    for location in (tmp_path / "new/run", f"{s3_bucket}/run"):
        Directory(location).validate_writable()
    assert not (tmp_path / "new").exists()
    assert read_files(Directory(f"{s3_bucket}/run")) == {}


def test_bucket_that_rejects_writes_is_rejected(s3_bucket, s3_traffic):
    s3_traffic.failure_counts = {"PUT": math.inf, "POST": math.inf}
    with pytest.raises(InputError, match="Cannot write"):
        Directory(f"{s3_bucket}/run").validate_writable()
