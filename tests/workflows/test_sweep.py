import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ticrl
from tests.pipeline import TINY_SETTINGS
from ticrl.curriculum.policy import Policy
from ticrl.tuning import tuner
from ticrl.workflows.context import RunContext
from ticrl.workflows.sweep_spec import read_sweep_spec, validate_search_space

TINY_TIMM_MODEL = Path(__file__).parents[1] / "compatibility/format_1/pretrained/timm"
SEARCH_SPACE = """
finalists: 2
final_cycles: 2
space:
  measurer.draw: {integer: [0, 999]}
  reward: [telescoping, cosine]
  noise:
    sigma: {loguniform: [5e-2, 1]}
"""


def run_sweep(spec, data, directory, **settings):
    (directory / "spec.yaml").write_text(spec)
    return ticrl.sweep(directory / "spec.yaml", data, directory / "out", **TINY_SETTINGS | settings)


def test_best_trial_is_selected_on_held_out_seeds_and_is_reproducible(ray_cluster, scans, tmp_path):
    trials = run_sweep(f"search: optuna\nasha: true\ntrials: 4{SEARCH_SPACE}", scans, tmp_path)
    out, (best_trial,) = tmp_path / "out", trials.query("chosen").to_dict("records")

    assert len(trials) == trials["config/noise.sigma"].nunique() == 4
    finalists = trials.dropna(subset="fresh_val_accuracy")
    assert sorted(finalists["val_accuracy"]) == sorted(trials["val_accuracy"])[2:]
    assert best_trial["fresh_val_accuracy"] == finalists["fresh_val_accuracy"].max()
    events = EventAccumulator(str(out / "tensorboard" / "trial-1")).Reload()
    assert [event.step for event in events.Scalars("actor_loss")] == [2, 4]

    policy = Policy.load(out / "policy.safetensors")
    assert policy.origin["noise"]["sigma"] == best_trial["config/noise.sigma"]
    reproduced = ticrl.train_agent(scans, tmp_path / "agent", config=out / "best.yaml")
    assert reproduced.digest == policy.digest

    # `fit` scores the pages with the feature weights that the policy was trained with.
    classifier = TINY_SETTINGS["classifier"]
    ticrl.fit(scans, tmp_path / "fit", policy=out / "policy.safetensors", classifier=classifier)
    assert (tmp_path / "fit/scores.csv").read_text() == (tmp_path / "agent/scores.csv").read_text()


def test_grid_search_continues_after_diverged_trial(ray_cluster, scans, tmp_path):
    spec = (
        "search: grid\nfinal_cycles: 1\nspace:\n  learner.learning_rate: [1e30, 1e-3, 1e-3]\n"
        "  measurer.weights: [[1, 0, 0, 0, 0], [0, 0, 0, 0, 1]]"
    )
    trials = run_sweep(spec, scans, tmp_path)
    diverged = trials["config/learner.learning_rate"] > 1
    assert len(trials) == 6
    # Each valid config has two trials, of which one is a finalist.
    assert trials["fresh_val_accuracy"].count() == 2
    assert trials["error"].str.contains("diverged").equals(diverged)
    assert not trials["chosen"][diverged].any()


def test_time_limit_stops_trials(ray_cluster, scans, tmp_path, monkeypatch):
    # The limit is exceeded with the third trial, independent of the machine's speed.
    monkeypatch.setattr(
        "ticrl.tuning.trial_store.TrialStore.elapsed_seconds",
        property(lambda store: 600 * len(store.states)),
    )
    trials = run_sweep(f"minutes: 25{SEARCH_SPACE}", scans, tmp_path, workers=1)
    assert len(trials) == 3


def test_workers_do_not_read_model_files(ray_cluster, scans, tmp_path, monkeypatch):
    model_directory = shutil.copytree(TINY_TIMM_MODEL, tmp_path / "model")
    run_trials = tuner.run_trials

    def delete_model_and_run_trials(*arguments):
        shutil.rmtree(model_directory)
        run_trials(*arguments)

    monkeypatch.setattr(tuner, "run_trials", delete_model_and_run_trials)
    model = {"model": str(model_directory), "image_size": 32, "epochs": 1, "rounds": 2}
    spec = "search: grid\nfinal_cycles: 1\nspace: {learner.learning_rate: [1e-3]}"
    trials = run_sweep(spec, scans, tmp_path, learner=model, classifier=model)

    assert not model_directory.exists()
    assert trials["cycles"].tolist() == [4]
    assert trials["fresh_val_accuracy"].item() > 0


@pytest.mark.parametrize("name", ["weights", "rewards", "noise", "all", "ablation", "quick"])
def test_shipped_spec_is_valid(name):
    spec = read_sweep_spec(name)
    validate_search_space(spec, RunContext.create("data", model="cnn").with_defaults(spec.settings))
    assert spec.trial_count >= 6


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        ("trials: 2\nspace: {noise.sigam: [1]}", "Did you mean noise.sigma"),
        ("trails: 2\nspace: {noise.sigma: [1]}", "trails"),
        ("space: {noise.sigma: [1]}", "needs a budget"),
        ("trials: 2\nspace: {noise.theta: {uniform: [0, 2]}}", "noise.theta = 2"),
        ("trials: 2\nspace: {agent.hidden: {uniform: [8, 64]}}", "takes integers"),
        ("search: grid\nspace: {noise.theta: {uniform: [0, 1]}}", "needs a list"),
        ("trials: 2\nspace: {label_noise: [0, 0.3]}", "changes the evaluation data"),
        ("trials: 2\nspace: {cycles: [1], agent.cycles: [2]}", "given twice"),
        ("trials: 2\nspace: {reward.weight: [0, 1]}\nsettings:", "only when"),
        ("trials: 2\nspace: {noise.sigma: {uniform: [1, 0]}}", "noise.sigma: lower bound"),
        ("objective: agent\ntrials: 2\nspace: {epochs: [1, 2]}", "does not affect agent training"),
        ("trials: 2\nspace: {epochs: [1], noise.sigma: [1]}", "part of a classifier sweep"),
        ("trials: 2\nspace: {epochs: [1], seed: [1, 2]}", "part of a classifier sweep"),
        ("trials: 2\nspace: {image_size: {integer: [32, 64]}}", "needs a list"),
        ("trials: 2\nadapt: true\nspace: {noise.sigma: [1]}", "only to a classifier sweep"),
        ("trials: 2\nspace: {noise.sigma: [1]}\nsettings: {gama: 1}", "no setting 'gama'"),
    ],
)
def test_invalid_spec_is_rejected_before_data_is_read(spec, expected_message, tmp_path):
    with pytest.raises(ticrl.InputError, match=expected_message):
        run_sweep(spec, "nonexistent", tmp_path)
