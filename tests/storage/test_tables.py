import csv
import io
import time

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ticrl.storage.directory import Directory
from ticrl.storage.tables import format_table, read_table, write_table, write_tensorboard_scalars

EDGE_CASE_STRINGS = st.text("=+-@' \t\r\n\",;aé1.", min_size=1) | st.sampled_from(
    ["NA", "007", "1.0", "nan"]
)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(EDGE_CASE_STRINGS, min_size=1, max_size=6))
def test_strings_round_trip(tmp_path_factory, names):
    directory = Directory(tmp_path_factory.getbasetemp())
    table = pd.DataFrame({"path": names, "page": range(len(names)), "suggested_label": names})
    write_table(directory, "names.csv", table)
    pd.testing.assert_frame_equal(read_table(directory.local / "names.csv"), table)


def test_formulas_are_escaped():
    names = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1", "a\r=1"]
    table = pd.DataFrame({"label": pd.Categorical(names), "=column": np.array(names, object)})
    rows = list(csv.reader(io.StringIO(format_table(table), newline="")))
    assert len(rows) == len(names) + 1
    assert {cell[0] for row in rows for cell in row} == {"'", "l", "a"}


def test_negative_numbers_are_not_escaped(tmp_path):
    table = pd.DataFrame({"reward": [-0.1 - 0.2, np.nan, -1e-9], "step": [-1, 0, 1]})
    write_table(Directory(tmp_path), "numbers.csv", table)
    assert "'" not in (tmp_path / "numbers.csv").read_text()
    pd.testing.assert_frame_equal(read_table(tmp_path / "numbers.csv"), table, check_exact=True)


def test_header_can_be_omitted():
    table = pd.DataFrame({"path": ["a b.png"], "label": [None]})
    assert (
        format_table(table.iloc[:0]) + format_table(table, header=False) == "path,label\na b.png,\n"
    )


def test_tensorboard_scalars_replace_earlier_events(tmp_path):
    start_time = time.time()
    table = pd.DataFrame({"step": [1, 2, 3], "loss": [0.5, np.nan, 0.25], "label": list("abc")})
    write_tensorboard_scalars(Directory(tmp_path), table.iloc[:1], "step")
    write_tensorboard_scalars(Directory(tmp_path), table, "step")

    events = EventAccumulator(str(tmp_path)).Reload()

    assert events.Tags()["scalars"] == ["loss"]
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(1, 0.5), (3, 0.25)]
    assert all(event.wall_time >= start_time for event in events.Scalars("loss"))
