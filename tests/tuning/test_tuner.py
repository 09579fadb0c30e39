"""The tuner, with an objective that does not involve the agent."""

import gc
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from ticrl import InputError
from ticrl.runtime.resources import WorkerPoolSpec
from ticrl.storage.directory import Directory
from ticrl.tuning.objective import DeadlineError, Objective, StepResult, Trial
from ticrl.tuning.search_space import SweepSpec
from ticrl.tuning.trial_store import TrialState, TrialStore
from ticrl.tuning.tuner import TunerOptions, reevaluate_top_trials, run_trials, select_top_trials


@pytest.mark.usefixtures("ray_cluster")
def test_custom_objective_is_resumed_ranked_and_reevaluated(tmp_path):
    # Local classes are pickled by value, so the workers need not import this module.
    @dataclass
    class AdditionTrial(Trial):
        increment: float
        total: float
        step_count: int

        def step(self):
            self.total += self.increment
            self.step_count += 1
            checkpoint = {"total": self.total, "step_count": self.step_count}
            weights = {"total": np.array([self.total])}
            return StepResult(self.total, weights, [], checkpoint if self.step_count < 2 else None)

        def close(self):
            pass

    class AdditionObjective(Objective):
        uses_gpus = False

        def create_trial(self, config, checkpoint):
            if config["increment"] < 0:
                raise InputError("increment is negative.")
            return AdditionTrial(config["increment"], **checkpoint or {"total": 0, "step_count": 0})

        def evaluate_weights(self, config, weights, seed_index):
            return weights["total"].item() + seed_index

    spec = SweepSpec(search="grid", space={"increment": [1, -1, 3, 2]})
    objective, pool = AdditionObjective(), WorkerPoolSpec(1, 1, 0)
    interrupted_store = TrialStore(Directory(tmp_path))
    interrupted_store.add_config({"increment": 1})
    saved_state = TrialState(scores=[10], checkpoint={"total": 10, "step_count": 1})
    interrupted_store.save_state({"increment": 1}, saved_state)

    run_trials(spec, objective, TrialStore(Directory(tmp_path)), pool, 0, lambda: None)

    store = TrialStore(Directory(tmp_path))
    states = [state for _, state in store.get_trials().values()]
    assert [state.scores for state in states] == [[10, 11], [0], [3, 6], [2, 4]]
    assert [state.error for state in states] == ["", "increment is negative.", "", ""]
    top_trials = select_top_trials(store, 2)
    assert reevaluate_top_trials(objective, top_trials, 3, pool) == {1: 12, 3: 7}


def create_logging_objective(log_path, step_seconds):
    """Return an objective whose trials have 4 steps and a constant score, and log each step."""

    @dataclass
    class LoggingTrial(Trial):
        score: float
        step_count: int
        deadline: float = float("inf")

        def set_deadline(self, timestamp):
            self.deadline = timestamp

        def step(self):
            end_time = time.time() + step_seconds(self.score, self.step_count + 1)
            time.sleep(max(0, min(end_time, self.deadline) - time.time()))
            if end_time > self.deadline:
                raise DeadlineError
            self.step_count += 1
            with log_path.open("a") as log:
                log.write(f"{self.score}:{self.step_count} ")
            checkpoint = {"step_count": self.step_count} if self.step_count < 4 else None
            return StepResult(self.score, {}, [], checkpoint)

        def close(self):
            pass

    class LoggingObjective(Objective):
        uses_gpus = False

        def create_trial(self, config, checkpoint):
            return LoggingTrial(config["score"], **checkpoint or {"step_count": 0})

        def evaluate_weights(self, config, weights, seed_index):
            return config["score"]

    return LoggingObjective()


@pytest.mark.usefixtures("ray_cluster")
def test_tune_restores_its_checkpoints_and_asha_after_an_interrupt(tmp_path, monkeypatch):
    log_path, directory = tmp_path / "log", Directory(tmp_path / "store")
    # Tune writes its snapshot during the slow step.
    objective = create_logging_objective(log_path, lambda *step: 3 if step == (5, 3) else 0.2)
    spec = SweepSpec(search="grid", asha=True, space={"score": [1, 5]})
    options = TunerOptions({"score": 5}, checkpoint_directory=tmp_path / "tune")
    arguments = WorkerPoolSpec(1, 0.5, 0), 0, lambda: None, options
    store = TrialStore(directory)
    save_state = store.save_state

    def interrupt_at_third_step(config, state):
        if len(state.scores) == 3:
            raise KeyboardInterrupt
        save_state(config, state)

    monkeypatch.setattr(store, "save_state", interrupt_at_third_step)
    with pytest.raises(KeyboardInterrupt):
        run_trials(spec, objective, store, *arguments)
    gc.collect()
    assert [state.checkpoint for state in TrialStore(directory).states.values()] == [{}]

    run_trials(spec, objective, TrialStore(directory), *arguments)

    # Only the interrupted step is repeated, and ASHA still has the first trial's score at step 2.
    assert log_path.read_text().split() == ["5:1", "5:2", "5:3", "5:3", "5:4", "1:1", "1:2"]
    trials = TrialStore(directory).get_trials().values()
    assert [state.scores for _, state in trials] == [[5] * 4, [1] * 2]
    assert not list((tmp_path / "tune").iterdir())


@pytest.mark.usefixtures("ray_cluster")
def test_time_limit_interrupts_a_step_and_corrupt_snapshot_is_replaced(tmp_path, capsys):
    objective = create_logging_objective(tmp_path / "log", lambda score, step: 600)
    spec = SweepSpec(minutes=0.1, space={"score": [1]})
    options = TunerOptions(requires_result=False, checkpoint_directory=tmp_path / "tune")
    (tmp_path / "tune/1-0.5-0").mkdir(parents=True)
    (tmp_path / "tune/1-0.5-0/tuner.pkl").write_bytes(b"")
    store = TrialStore(Directory(tmp_path / "store"))
    store.add_config({"score": 1})

    run_trials(spec, objective, store, WorkerPoolSpec(1, 0.5, 0), 0, lambda: None, options)

    assert "cannot restore" in capsys.readouterr().err
    assert not store.states
    assert 6 <= TrialStore(Directory(tmp_path / "store")).elapsed_seconds < 60


def test_only_measured_time_counts_toward_the_limit(tmp_path, monkeypatch):
    clock = [0]
    monkeypatch.setattr(
        "ticrl.tuning.trial_store.time", SimpleNamespace(monotonic=lambda: clock[0])
    )
    for _ in range(2):
        store = TrialStore(Directory(tmp_path))
        clock[0] += 1000
        with store.measure_time():
            clock[0] += 7
        clock[0] += 1000
    assert store.elapsed_seconds == 14
