import json
import math
from dataclasses import replace

import numpy as np
import pytest

import ticrl
from tests.pipeline import TINY_SETTINGS
from ticrl.inference.model_file import load_model
from ticrl.storage.directory import Directory
from ticrl.storage.serialization import read_yaml
from ticrl.storage.tables import read_table
from ticrl.tuning.classifier_objective import ClassifierObjective
from ticrl.tuning.objective import DeadlineError
from ticrl.tuning.search_space import SweepSpec
from ticrl.tuning.trial_store import TrialState, TrialStore
from ticrl.workflows import sweep_classifier
from ticrl.workflows.context import RunContext, load_policy
from ticrl.workflows.sweep_finalists import choose_finalist, evaluate_finalists, select_top_trials
from ticrl.workflows.sweep_preparation import SweepPreparation, override_settings
from ticrl.workflows.sweep_spec import adapt_spec, get_first_config, read_sweep_spec

SETTINGS = {
    "classifier": TINY_SETTINGS["classifier"] | {"image_size": 32, "epochs": 3, "rounds": 4},
    "measurer": TINY_SETTINGS["measurer"],
}
LEARNING_RATE = "classifier.learning_rate"


def adapt_shipped_spec(**settings):
    context = RunContext.create("data", **settings)
    spec = adapt_spec(read_sweep_spec("classifier"), context)
    return spec, context.with_defaults(spec.settings)


def run_steps(objective, config, step_count=math.inf):
    trial, scores = objective.create_trial(config, None), []
    while True:
        result = trial.step()
        scores.append(result.score)
        if result.checkpoint is None or len(scores) == step_count:
            return TrialState(scores, result.history, result.best_weights)


def create_store(directory, trials):
    store = TrialStore(Directory(directory))
    for config, state in trials:
        store.add_config(config)
        store.save_state(config, state)
    return store


@pytest.fixture(scope="module")
def preparation(scans):
    context = RunContext.create(scans, deliver="cascade", **SETTINGS)
    return SweepPreparation(context, context.load_dataset(), load_policy(context, None, [])[1])


@pytest.fixture(scope="module")
def objective(preparation):
    spec = SweepSpec(trials=1, space={LEARNING_RATE: [5e-3]})
    return ClassifierObjective.from_spec(spec, preparation.prepare, math.inf)


@pytest.fixture(scope="module")
def complete_trials(objective):
    configs = [{LEARNING_RATE: rate} for rate in (5e-3, 4e-3)]
    return {number: (each, run_steps(objective, each)) for number, each in enumerate(configs, 1)}


@pytest.mark.parametrize(
    "settings",
    [{}, {"model": "cnn"}, {"epochs": 3, "quality": "fast"}, {"preset": "paper"}],
    ids=str,
)
def test_first_trial_of_shipped_spec_has_the_config_of_fit(settings):
    spec, context = adapt_shipped_spec(**settings)
    first_context = override_settings(context, get_first_config(spec, context))
    assert first_context.config == RunContext.create("data", **settings).config
    assert spec.space.keys().isdisjoint(context.provided_names)


def test_agent_spec_has_no_classifier_keys_in_the_manifest():
    assert list(json.loads(read_sweep_spec("quick").model_dump_json()))[-1] == "final_cycles"


@pytest.mark.parametrize(
    ("spec", "keywords", "expected_message"),
    [
        ("classifier", {"minutes": 0}, "minutes = 0"),
        ("classifier", {"max_latency_ms": math.nan}, "must be a positive number"),
        ("classifier", {"model": "probe"}, "nothing to search"),
        ("quick", {"max_latency_ms": 10}, "max_latency_ms needs a classifier sweep"),
    ],
)
def test_invalid_argument_is_rejected_before_data_is_read(spec, keywords, expected_message):
    with pytest.raises(ticrl.InputError, match=expected_message):
        ticrl.sweep(spec, "nonexistent", **keywords)


@pytest.mark.slow
def test_trial_has_the_job_of_fit(objective, preparation):
    config = {
        "classifier.teacher_weight": 0.3,
        "classifier.distillation_weight": 0,
        "measurer.mix": 0.2,
        "pacing.start": 0.4,
    }
    other = SweepPreparation(
        override_settings(preparation.context, config),
        preparation.context.load_dataset(),
        objective.create_job({}).policy,
    )
    teacher = other.load_teacher({})
    (expected,) = teacher.setup.create_jobs(
        teacher.scored, other.context.config, teacher.policy, ["agent"]
    )
    job = objective.create_job(config)

    assert (job.config, job.pacing) == (expected.config, expected.pacing)
    assert job.targets.embeddings.shape == expected.targets.embeddings.shape
    np.testing.assert_allclose(job.targets.probabilities, expected.targets.probabilities, atol=1e-6)
    np.testing.assert_allclose(
        job.ranking.inclusion_threshold, expected.ranking.inclusion_threshold, atol=1e-6
    )


@pytest.mark.slow
def test_trial_resumes_exactly_and_stops_at_its_deadline(objective, complete_trials):
    config, expected = complete_trials[1]
    trial = objective.create_trial(config, None)
    resumed = objective.create_trial(config, trial.step().checkpoint)
    assert resumed.step().history == expected.history[:2]
    resumed.set_deadline(0)
    with pytest.raises(DeadlineError):
        resumed.step()


@pytest.mark.slow
def test_partial_student_is_no_finalist_if_there_is_a_teacher(objective, preparation, tmp_path):
    state = replace(run_steps(objective, {}, step_count=1), scores=[1.0])
    top_trials = select_top_trials(objective, create_store(tmp_path, [({}, state)]), 3)
    assert list(top_trials) == [1]
    finalists = evaluate_finalists(objective, preparation, top_trials)
    assert [finalist.kind for finalist in finalists] == ["teacher"]


@pytest.mark.slow
def test_only_weights_of_the_first_and_the_top_trials_are_kept(
    objective, complete_trials, tmp_path
):
    _, state = complete_trials[1]
    trials = [({LEARNING_RATE: x}, replace(state, scores=[x])) for x in (0.1, 0.4, 0.2, 0.3)]
    trials.append(({LEARNING_RATE: 0.9}, replace(state, scores=[0.9], history=state.history[:1])))
    store = create_store(tmp_path, trials)
    top_trials = select_top_trials(objective, store, 2)
    store.drop_weights([config for config, _ in top_trials.values()])

    assert list(top_trials) == [2, 4, 1]
    stored_trials = TrialStore(Directory(tmp_path)).get_trials()
    assert [key for key, (_, each) in stored_trials.items() if each.best_weights] == [1, 2, 4]


@pytest.mark.slow
def test_weight_average_is_a_finalist_only_if_validation_prefers_it(
    objective, preparation, complete_trials
):
    def list_averages(score):
        trials = {
            number: (config, replace(state, scores=[score]))
            for number, (config, state) in complete_trials.items()
        }
        finalists = evaluate_finalists(objective, preparation, trials)
        return [finalist for finalist in finalists if len(finalist.trial_numbers) > 1]

    assert not list_averages(1.0)
    (average,) = list_averages(0.0)
    first, second = (state.best_weights for _, state in complete_trials.values())
    for key, array in average.state.best_weights.items():
        expected = (first[key] + second[key]) / 2 if array.dtype.kind == "f" else first[key]
        np.testing.assert_allclose(array, expected, rtol=1e-6)


@pytest.mark.slow
def test_latency_limit_selects_student_alone_and_rejects_slower_trials(
    objective, preparation, complete_trials
):
    student_ms = objective.get_prepared({}).latency_ms
    limited = replace(objective, max_latency_ms=student_ms)
    finalists = evaluate_finalists(limited, preparation, {1: complete_trials[1]})
    assert [finalist.kind for finalist in finalists] == ["cascade", "student", "teacher"]
    assert finalists[0].latency_ms > student_ms
    assert choose_finalist(finalists[:2], student_ms) is finalists[1]
    with pytest.raises(ticrl.InputError, match="max_latency_ms is"):
        replace(objective, max_latency_ms=student_ms / 2).create_trial({}, None)


def test_sweep_delivers_the_model_that_fit_trains_with_best_yaml(
    ray_cluster, scans, tmp_path, monkeypatch
):
    # A trial's validation accuracy does not include orientation correction.
    monkeypatch.setattr("ticrl.workflows.delivery.fit_orientation", lambda *_: None)
    spec, out = tmp_path / "spec.yaml", tmp_path / "out"
    spec.write_text(f"search: grid\nfinalists: 1\nspace: {{{LEARNING_RATE}: [1e30, 5e-3]}}")
    trials = ticrl.sweep(spec, scans, out, workers=1, **SETTINGS)

    assert trials[f"config/{LEARNING_RATE}"].tolist() == [5e-3, 1e30]
    assert trials["status"].tolist() == ["complete", "failed"]
    assert trials["chosen"].tolist() == [True, False]
    result = json.loads((out / "result.json").read_bytes())
    assert result["val_accuracy"] == pytest.approx(trials["val_accuracy"][0])
    assert "against prediction time" in (out / "report.html").read_text("utf-8")
    assert len(ticrl.Predictor.load(out).predict(next(scans.glob("*/0*.jpg")))) == 1
    assert not list(out.glob("sweep-state/*"))

    ticrl.fit(scans, tmp_path / "fit", config=out / "best.yaml")
    history, expected = (read_table(each / "history.csv") for each in (out, tmp_path / "fit"))
    np.testing.assert_allclose(history["train_loss"], expected["train_loss"], rtol=0.05)

    model_bytes = (out / "model.safetensors").read_bytes()
    assert ticrl.sweep(spec, scans, out, **SETTINGS).equals(trials)
    assert (out / "model.safetensors").read_bytes() == model_bytes


@pytest.mark.slow
@pytest.mark.parametrize("deliver", ["cascade", "student"])
def test_sweep_without_a_complete_trial_delivers_a_model(deliver, scans, tmp_path, monkeypatch):
    def run_one_step(spec, objective, context, store, directory, has_fallback):
        assert has_fallback == (deliver == "cascade")
        if not has_fallback:
            store.add_config(config := get_first_config(spec, context))
            store.save_state(config, run_steps(objective, config, step_count=1))

    monkeypatch.setattr(sweep_classifier, "_run_remaining_trials", run_one_step)
    ticrl.sweep("classifier", scans, tmp_path, minutes=1, deliver=deliver, **SETTINGS)

    model = load_model(tmp_path / "model.safetensors")
    if deliver == "cascade":
        assert model.student is None
        assert read_yaml(tmp_path / "best.yaml")["classifier.model"] == "probe"
    else:
        assert len(read_table(tmp_path / "history.csv")) == 1
    assert "Selected: " in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_unfinished_first_trial_is_reported(scans, complete_trials, tmp_path, monkeypatch, capsys):
    def finish_second_trial(spec, objective, context, store, directory, has_fallback):
        for config, _ in complete_trials.values():
            store.add_config(config)
        store.save_state(*complete_trials[2])

    monkeypatch.setattr(sweep_classifier, "_run_remaining_trials", finish_second_trial)
    (spec := tmp_path / "spec.yaml").write_text(
        f"search: grid\nspace: {{{LEARNING_RATE}: [5e-3, 4e-3]}}"
    )
    trials = ticrl.sweep(spec, scans, tmp_path / "out", **SETTINGS)

    assert trials["status"].tolist() == ["stopped", "complete"]
    assert "Increase --minutes" in " ".join("".join(capsys.readouterr()).split())
