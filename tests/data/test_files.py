import errno
import pickle

import pytest

from ticrl.data.files import (
    ReadErrorCode,
    UnreadableFileError,
    list_relative_paths,
    open_local_copy,
    wrap_read_errors,
)
from ticrl.errors import InputError


@pytest.mark.parametrize(
    ("cause", "code", "reason"),
    [
        (OSError(errno.ENOENT, ""), ReadErrorCode.NOT_FOUND, "file not found"),
        (OSError(errno.EACCES, ""), ReadErrorCode.PERMISSION_DENIED, "permission denied"),
        (OSError(errno.ENOTDIR, ""), ReadErrorCode.IO_ERROR, "not a directory"),
        (OSError("host not found"), ReadErrorCode.IO_ERROR, "host not found"),
        (UnreadableFileError(ReadErrorCode.EMPTY), ReadErrorCode.EMPTY, "empty file"),
    ],
)
def test_read_error_keeps_code_and_message_when_pickled(cause, code, reason):
    with pytest.raises(UnreadableFileError) as caught, wrap_read_errors("a.png"):
        raise cause
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert error.code is code
        assert str(error) == f"Cannot read a.png: {reason}."


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EMFILE, errno.ESTALE, errno.ENOTCONN])
def test_system_error_is_not_attributed_to_the_file(code):
    with pytest.raises(InputError, match=r"a\.png") as caught, wrap_read_errors("a.png"):
        raise OSError(code, "")
    assert not isinstance(caught.value, UnreadableFileError)


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_symlink_loops_are_skipped(tmp_path, prefix):
    for path in ("data/a/page", "outside/page", "linked/page"):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).touch()
    links = {"self": "self", "x": "y", "y": "x", "here": ".", "root": "..", "parent": "../.."}
    for name, target in (links | {"valid": "../../linked"}).items():
        (tmp_path / "data/a" / name).symlink_to(target)
    root = f"{prefix}{tmp_path}/data"

    assert list_relative_paths(root) == ["a/page", "a/self", "a/valid/page", "a/x", "a/y"]
    with (
        pytest.raises(UnreadableFileError, match="symbolic links"),
        wrap_read_errors("x"),
        open_local_copy(f"{root}/a/x"),
    ):
        pass
