import itertools
import time

import pytest

from ticrl.parallel import get_cpu_count, map_threads


def test_results_are_in_input_order():
    def sleep_and_return(delay):
        time.sleep(delay)
        return delay

    delays = [0.05, 0.0, 0.02, 0.0]
    assert list(map_threads(sleep_and_return, delays, 4)) == delays


def test_input_is_read_lazily():
    counter = itertools.count()
    results = map_threads(abs, counter, 2)
    assert next(results) == 0
    results.close()
    assert next(counter) == 5


def test_error_propagates_to_caller():
    with pytest.raises(ValueError, match="invalid literal"):
        list(map_threads(int, ["1", "x"]))


def test_loky_max_cpu_count_limits_cpu_count(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assert get_cpu_count() == 1
