"""Files written by commit 5c6f711 open through the documented interface, with the same results.

The runs use that commit's default encoder and policy without naming them. A stored run, policy or
model must keep its own when a default changes, so never regenerate these files to pass a test.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import ticrl

GOLDEN_DIRECTORY = Path(__file__).with_name("format_1")
EXPECTED = json.loads((GOLDEN_DIRECTORY / "expected.json").read_text())
METRICS = EXPECTED["metrics"]
# Absolute tolerances for float32 kernels, which differ between CPUs.
INFERENCE_TOLERANCE, TRAINING_TOLERANCE = 1e-3, 5e-3


@pytest.fixture(autouse=True)
def golden_copy(tmp_path, monkeypatch):
    """Work in a copy of the golden files, whose stored paths are relative to their root."""
    monkeypatch.chdir(shutil.copytree(GOLDEN_DIRECTORY, tmp_path / "golden"))
    monkeypatch.setenv("TICRL_FLOAT32", "1")


@pytest.fixture(scope="module")
def float32_cache(tmp_path_factory):
    """Cache float32 embeddings from a subprocess: running Ray workers ignore TICRL_FLOAT32."""
    directory = shutil.copytree(GOLDEN_DIRECTORY, tmp_path_factory.mktemp("float32") / "golden")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TICRL_CACHE", str(directory.with_name("cache")))
        patch.setenv("TICRL_FLOAT32", "1")
        command = [sys.executable, "-m", "ticrl", "score", "pages", "--out", "runs/finished"]
        subprocess.run(command, cwd=directory, check=True)
        yield


def read_golden_table(path):
    return pd.read_csv(GOLDEN_DIRECTORY / path)


def assert_tables_close(actual, expected, tolerance):
    """Compare the columns of `expected`; later versions may add others."""
    expected = pd.DataFrame(expected)
    actual = actual[expected.columns]
    assert_frame_equal(actual, expected, check_dtype=False, rtol=0, atol=tolerance)


def step_scheduler(scheduler, metrics):
    return [scheduler.threshold, *(scheduler.step(**row) for row in metrics)]


def create_sampler(case):
    row_count = len(case["arguments"]["labels"])
    return ticrl.CurriculumSampler(range(row_count), case["scores"], **case["arguments"])


@pytest.mark.parametrize(
    "model",
    [
        "runs/finished",
        pytest.param("models/timm.safetensors", marks=pytest.mark.slow),
        pytest.param("models/transformers.safetensors", marks=pytest.mark.slow),
    ],
)
def test_model_gives_same_predictions(model):
    shutil.rmtree("pretrained")
    predictions = ticrl.predict(model, "inbox")
    assert_tables_close(predictions, EXPECTED["models"][model], INFERENCE_TOLERANCE)


@pytest.mark.parametrize("policy", EXPECTED["schedulers"])
def test_policy_gives_same_thresholds(policy):
    scheduler = ticrl.Scheduler.load(policy, rounds=10, start=0.5)
    expected = EXPECTED["schedulers"][policy]["thresholds"]
    assert step_scheduler(scheduler, METRICS) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("policy", EXPECTED["schedulers"])
def test_scheduler_state_resumes(policy):
    case = EXPECTED["schedulers"][policy]
    scheduler = ticrl.Scheduler.load(policy, rounds=10)
    scheduler.load_state_dict(case["state"])
    assert scheduler.state_dict().items() >= case["state"].items()
    assert step_scheduler(scheduler, METRICS[4:]) == pytest.approx(case["thresholds"][4:], abs=1e-6)


@pytest.mark.parametrize("saved_at", ["between_rounds", "within_round"])
@pytest.mark.parametrize("name", EXPECTED["samplers"])
def test_sampler_state_resumes_with_same_indices(name, saved_at):
    case = EXPECTED["samplers"][name]
    state = case[saved_at]
    for metrics, expected in zip(METRICS[2:], case["rounds"], strict=True):
        # A new sampler for each round checks that saving again preserves the format 1 shuffle.
        sampler = create_sampler(case)
        sampler.load_state_dict(state)
        sampler.rewind()
        assert sampler.threshold == pytest.approx(expected["threshold"], abs=1e-6)
        assert sampler.selected().tolist() == expected["selected"]
        assert list(sampler) == expected["indices"]
        sampler.step(**metrics)
        state = sampler.state_dict()


@pytest.mark.slow
@pytest.mark.usefixtures("float32_cache")
class TestRunDirectories:
    @pytest.mark.parametrize("name", EXPECTED["finished_runs"])
    def test_scores_are_recomputed_equal(self, name):
        settings = EXPECTED["finished_runs"][name]["settings"]
        ticrl.score("pages", f"runs/{name}", **settings).to_csv("actual.csv", index=False)
        expected = read_golden_table(f"runs/{name}/scores.csv")
        assert_tables_close(pd.read_csv("actual.csv"), expected, INFERENCE_TOLERANCE)

    @pytest.mark.parametrize("name", EXPECTED["finished_runs"])
    def test_finished_run_returns_stored_result(self, name):
        case, run = EXPECTED["finished_runs"][name], Path("runs", name)
        stored = {path: path.read_bytes() for path in run.iterdir()}
        stored_steps = json.loads(stored.pop(run / "run.json"))["steps"]

        result = getattr(ticrl, case["function"])("pages", run, **case["settings"])

        assert {key: getattr(result, key) for key in case["result"]} == case["result"]
        assert [path for path in stored if path.read_bytes() != stored[path]] == []
        assert (run / "report.html").is_file()
        steps = json.loads((run / "run.json").read_text())["steps"]
        for step, inputs in stored_steps.items():
            assert steps[step].items() >= inputs.items()

    @pytest.mark.parametrize("name", EXPECTED["unfinished_fits"])
    def test_fit_checkpoint_resumes(self, name):
        case, run = EXPECTED["unfinished_fits"][name], Path("runs", name)

        ticrl.fit("pages", run, **case["settings"])

        assert_tables_close(pd.read_csv(run / "history.csv"), case["history"], TRAINING_TOLERANCE)
        views = pd.read_csv(run / "pages.csv")["views"]
        np.testing.assert_array_equal(views, np.array(case["views"], dtype=float))
        assert_tables_close(ticrl.predict(run, "inbox"), case["predictions"], TRAINING_TOLERANCE)

    def test_agent_checkpoint_resumes(self):
        """Episodes after the checkpoint may differ, so only the stored rows must be equal."""
        case, run = EXPECTED["unfinished_agents"]["agent_midway"], Path("runs/agent_midway")
        stored = read_golden_table(run / "agent.csv").drop(columns="chosen")

        ticrl.train_agent("pages", run, **case["settings"])

        history = pd.read_csv(run / "agent.csv")
        assert_tables_close(history.head(len(stored)), stored, 1e-9)
        assert history["cycles"].tolist() == case["history"]["cycles"]
        assert (run / "policy.safetensors").is_file()

    def test_last_agent_checkpoint_exports_same_policy(self):
        case = EXPECTED["unfinished_agents"]["agent_last_iteration"]
        run = Path("runs/agent_last_iteration")

        ticrl.train_agent("pages", run, **case["settings"])

        assert_tables_close(pd.read_csv(run / "agent.csv"), case["history"], 1e-9)
        scheduler = ticrl.Scheduler.load(run / "policy.safetensors", rounds=10, start=0.5)
        assert step_scheduler(scheduler, METRICS) == pytest.approx(case["thresholds"], abs=1e-6)

    def test_sweep_resumes(self):
        """Trial 1 was finished, and trial 2 had completed one of its three steps."""
        case = EXPECTED["sweep"]
        expected = pd.DataFrame(case["trials"])

        trials = ticrl.sweep("sweep.yaml", "pages", "runs/sweep", **case["settings"])

        assert_tables_close(trials, expected[["config/noise.sigma", "cycles"]], 1e-9)
        # An equal duration shows that trial 1 was restored, and not trained again.
        assert_tables_close(trials.head(1), expected[["val_accuracy", "seconds"]].head(1), 1e-9)
        assert trials["chosen"].sum() == 1

    def test_comparison_returns_stored_results(self):
        results = ticrl.compare("pages", "runs/compare", **EXPECTED["compare"]["settings"])
        assert_tables_close(results, read_golden_table("runs/compare/results.csv"), 1e-9)

    @pytest.mark.parametrize("name", EXPECTED["default_directories"])
    def test_new_run_does_not_enter_a_stored_default_directory(self, name):
        case = EXPECTED["default_directories"][name]
        shutil.rmtree("runs")
        getattr(ticrl, case["function"])("pages", measurer="probe", **case["settings"])
        (directory,) = Path("runs").iterdir()
        assert directory.name != case["directory"]

    @pytest.mark.parametrize("settings", [{}, {"measurer": {"mix": 0.5}}])
    def test_policy_keeps_its_measurer_in_a_new_run(self, settings):
        classifier = EXPECTED["finished_runs"]["finished"]["settings"]["classifier"]
        policy = "runs/finished/policy.safetensors"
        ticrl.fit("pages", "new", policy=policy, classifier=classifier, **settings)
        recorded = json.loads(Path("new/run.json").read_text())["steps"]["score"]
        stored = json.loads(Path("runs/finished/run.json").read_text())["steps"]["score"]
        for key in ("measurer.name", "measurer.image_size", "backbone_weights"):
            assert recorded[key] == stored[key]

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("label_noise", 0.1),
            ("measurer.image_size", 96),
            ("measurer.mix", 0.5),
            ("agent.gamma", 0.9),
            ("agent.control.max_step", 0.02),
            ("learner.learning_rate", 0.1),
            ("reward.cost", 0.5),
            ("noise.sigma", 0.1),
            ("classifier.shift", 0.2),
            ("pacing.ramp", 0.33),
            ("schedule", "standard"),
        ],
    )
    def test_changed_setting_is_rejected(self, name, value):
        settings = EXPECTED["finished_runs"]["finished"]["settings"] | {name: value}
        manifest = Path("runs/finished/run.json").read_bytes()
        with pytest.raises(ticrl.InputError, match=rf"(?s)runs/finished.*{name}.*{value}"):
            ticrl.run("pages", "runs/finished", **settings)
        assert Path("runs/finished/run.json").read_bytes() == manifest

    def test_changed_policy_is_rejected(self):
        settings = EXPECTED["unfinished_fits"]["fit_ema"]["settings"]
        settings = settings | {"policy": "policies/random_paper.safetensors"}
        with pytest.raises(ticrl.InputError, match=r"(?s)runs/fit_ema.*policy"):
            ticrl.fit("pages", "runs/fit_ema", **settings)

    def test_changed_pages_are_rejected(self):
        min(Path("pages").rglob("*.jpg")).unlink()
        with pytest.raises(ticrl.InputError, match="runs/finished"):
            ticrl.score("pages", "runs/finished")
