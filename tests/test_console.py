"""Control characters in names never reach the terminal."""

import sys
from types import SimpleNamespace

import pandas as pd
import pytest

from ticrl.console import log_message, print_table
from ticrl.data.files import ReadErrorCode, UnreadableFileError
from ticrl.errors import InputError

NAME = "é\x1b[2J\r\n\x07\x7f\x9b\u202e"
ESCAPED_NAME = r"é\x1b[2J\r\n\x07\x7f\x9b\u202e"


def test_message_is_escaped(capsys):
    log_message(NAME, "請求書 \udce9")
    assert capsys.readouterr().err == f"{ESCAPED_NAME}\n請求書 \\udce9\n"


def test_error_is_escaped():
    assert str(InputError(NAME)) == ESCAPED_NAME
    assert ESCAPED_NAME in str(UnreadableFileError(ReadErrorCode.EMPTY, location=NAME))


@pytest.mark.parametrize("dtype", ["str", "object", "category"])
def test_table_is_escaped(capsys, dtype):
    print_table(pd.DataFrame({NAME: pd.Series([NAME], dtype=dtype), "count": [3]}))
    assert capsys.readouterr().out.split() == [ESCAPED_NAME, "count", ESCAPED_NAME, "3"]


@pytest.mark.slow
@pytest.mark.parametrize(("is_terminal", "cell"), [(True, ESCAPED_NAME), (False, f'"{NAME}"')])
def test_predictions_are_escaped_only_on_a_terminal(capsys, monkeypatch, is_terminal, cell):
    from ticrl.workflows.predict import print_predictions

    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    batch = SimpleNamespace(predictions=pd.DataFrame({"path": [NAME], "label": [NAME]}))
    print_predictions([batch, batch])
    assert capsys.readouterr().out == "path,label\n" + f"{cell},{cell}\n" * 2
