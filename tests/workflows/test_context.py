"""A run computes with the config that it records, and its arguments are visible in `help`."""

import inspect
import json
import pydoc
from dataclasses import FrozenInstanceError, fields, replace

import pytest

import ticrl
from tests.pipeline import TINY_SETTINGS
from ticrl.cli.options import ClassifierFlags, DataFlags, ModelFlags, RayFlags
from ticrl.curriculum.policy import Policy
from ticrl.curriculum.scheduler import DEFAULT_POLICY_PATH
from ticrl.workflows.context import RunContext
from ticrl.workflows.manifest import get_pinned_measurer
from ticrl.workflows.run_directory import RunDirectory, serialize_inputs

SWEPT_MEASURER = TINY_SETTINGS["measurer"] | {"weights": [0.0, 1.0, 0.0, 0.0, 0.0], "mix": 0.25}
CLASSIFIER = TINY_SETTINGS["classifier"] | {"epochs": 1, "rounds": 2}
LABELED_DATA_WORKFLOWS = ["audit", "compare", "fit", "run", "score", "sweep", "train_agent"]


def write_policy(path, measurer):
    """Write a policy that was trained with `measurer`, and return `path`."""
    config = RunContext.create("data", measurer=measurer).config
    origin = {"measurer": get_pinned_measurer(config)}
    path.write_bytes(replace(Policy.load(DEFAULT_POLICY_PATH), origin=origin).to_bytes())
    return path


@pytest.fixture
def swept_policy(tmp_path):
    return write_policy(tmp_path / "swept.safetensors", SWEPT_MEASURER)


def read_manifest(directory):
    return json.loads((directory / "run.json").read_text())


def test_context_is_immutable():
    context = RunContext.create("data", epochs=3)

    updated = context.with_defaults({"epochs": 5, "seed": 7})

    assert (updated.config.classifier.epochs, updated.config.seed) == (3, 7)
    assert (context.config.seed, context.settings) == (0, {"classifier.epochs": 3})
    with pytest.raises(FrozenInstanceError):
        context.config = updated.config
    with pytest.raises(TypeError):
        context.settings["seed"] = 7


@pytest.mark.slow
def test_fit_records_the_policy_measurer_that_it_scores_with(swept_policy, scans, tmp_path):
    fit_directory, score_directory = tmp_path / "fit", tmp_path / "score"

    ticrl.fit(scans, fit_directory, policy=swept_policy, classifier=CLASSIFIER)
    ticrl.score(scans, score_directory, measurer=SWEPT_MEASURER)

    recorded = read_manifest(fit_directory)["steps"]["score"]
    assert recorded.items() >= serialize_inputs({"measurer": SWEPT_MEASURER}).items()
    assert recorded == read_manifest(score_directory)["steps"]["score"]
    scores = (fit_directory / "scores.csv").read_text()
    assert scores == (score_directory / "scores.csv").read_text()


@pytest.mark.slow
def test_fit_corrects_format_1_manifest_with_default_measurer(scans, tmp_path):
    out = tmp_path / "out"
    measurer = SWEPT_MEASURER | {"name": "probe", "quality": "best"}
    policy = write_policy(tmp_path / "swept.safetensors", measurer)
    # With this split version, the run has the defaults of format 1.
    RunDirectory(out).write_steps({"data": {"split_version": 1}})
    result = ticrl.fit(scans, out, policy=policy, classifier=CLASSIFIER)
    expected, manifest = read_manifest(out), read_manifest(out)
    del manifest["steps"]["fit"]["deliver"]
    default_measurer = get_pinned_measurer(RunContext.create(scans, measurer="probe").config)
    manifest["steps"]["score"] |= serialize_inputs({"measurer": default_measurer})
    (out / "run.json").write_text(json.dumps(manifest))

    assert ticrl.fit(scans, out, policy=policy, classifier=CLASSIFIER) == result
    assert read_manifest(out) == expected


@pytest.mark.slow
@pytest.mark.parametrize("first_step", ["score", "fit"])
def test_fit_rejects_scores_from_another_measurer(first_step, swept_policy, scans, tmp_path):
    out, arguments = tmp_path / "out", {"policy": swept_policy, "classifier": CLASSIFIER}
    if first_step == "score":
        ticrl.score(scans, out, measurer="probe")
    else:
        ticrl.fit(scans, out, measurer="probe", **arguments)

    with pytest.raises(ticrl.InputError, match=r"measurer\.image_size was 128, and is now 64"):
        ticrl.fit(scans, out, **arguments)


@pytest.mark.parametrize("name", LABELED_DATA_WORKFLOWS)
def test_workflow_declares_and_documents_its_flags(name):
    workflow = getattr(ticrl, name)
    flag_groups = [DataFlags, RayFlags]
    if name in ("compare", "fit", "run"):
        flag_groups.append(ClassifierFlags)
    if name in ("fit", "run"):
        flag_groups.append(ModelFlags)
    flag_names = {field.name for group in flag_groups for field in fields(group)} - {"set"}

    parameters = inspect.signature(workflow).parameters
    lines = inspect.getdoc(workflow).splitlines()
    documented = {word.lstrip("*") for line in lines for word in line.split(", ")}
    assert flag_names <= parameters.keys() <= documented


@pytest.mark.parametrize("name", LABELED_DATA_WORKFLOWS)
def test_workflow_forwards_every_keyword(name, monkeypatch):
    class ContextCreatedError(Exception):
        pass

    def capture_keywords(data, out, **keywords):
        raise ContextCreatedError(keywords)

    monkeypatch.setattr(RunContext, "create", capture_keywords)
    workflow = getattr(ticrl, name)
    keywords = {
        parameter.name: f"value of {parameter.name}"
        for parameter in inspect.signature(workflow).parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY
        and parameter.name not in ("policy", "schedules", "seeds", "minutes", "max_latency_ms")
    } | {"noise": {"sigma": 0.1}}
    arguments = ("quick", "data") if name == "sweep" else ("data",)

    with pytest.raises(ContextCreatedError) as raised:
        workflow(*arguments, **keywords)

    assert raised.value.args == (keywords,)


def test_help_shows_typed_keywords():
    text = pydoc.plain(pydoc.render_doc(ticrl.fit))

    assert "model: str | None = None" in text
    assert "epochs: float | None = None" in text
