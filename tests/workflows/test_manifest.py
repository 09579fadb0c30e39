"""The keys of `run.json` are a file format, independent of the config classes' field names."""

import json
from datetime import date
from importlib.metadata import version
from pathlib import Path

import pytest

from ticrl import InputError
from ticrl.workflows.config import RunConfig, iter_setting_names, resolve_config
from ticrl.workflows.manifest import (
    RECORDED_SETTINGS,
    build_agent_inputs,
    build_fit_inputs,
    build_sweep_inputs,
    get_pinned_measurer,
)
from ticrl.workflows.run_directory import RunDirectory, hash_config, serialize_inputs

GOLDEN_RUNS = Path(__file__).parents[1] / "compatibility/format_1/runs"
CONFIG = resolve_config({"classifier.model": "cnn"})


def read_golden_step(run, step):
    return json.loads((GOLDEN_RUNS / run / "run.json").read_text())["steps"][step]


def test_every_setting_is_recorded():
    assert sorted(RECORDED_SETTINGS) == sorted(iter_setting_names(RunConfig))


@pytest.mark.parametrize(
    ("run", "step", "inputs", "other_keys"),
    [
        ("finished", "agent", build_agent_inputs(CONFIG)["agent"], set()),
        ("finished", "fit", build_fit_inputs(CONFIG, None)["fit"], {"policy"}),
        ("sweep", "sweep", build_sweep_inputs("{}", CONFIG)["sweep"], set()),
        (
            "finished",
            "score",
            {"measurer": get_pinned_measurer(CONFIG)},
            {"seed", "label_noise", "backbone_weights"},
        ),
    ],
)
def test_format_1_keys_are_still_written(run, step, inputs, other_keys):
    assert read_golden_step(run, step).keys() - serialize_inputs(inputs).keys() == other_keys


def test_renamed_field_raises_instead_of_changing_its_key(monkeypatch):
    fields = CONFIG.model_dump()
    fields["noise"]["std"] = fields["noise"].pop("sigma")
    monkeypatch.setattr(RunConfig, "model_dump", lambda self: fields)

    with pytest.raises(KeyError, match=r"noise\.sigma"):
        build_agent_inputs(CONFIG)


def test_digest_of_default_inputs_is_stable():
    inputs = build_agent_inputs(CONFIG) | build_fit_inputs(CONFIG, None)

    assert hash_config(inputs, get_pinned_measurer(CONFIG)) == "4ec433be4ce37257"


def test_changed_value_is_rejected_and_added_key_is_accepted(tmp_path):
    directory = RunDirectory(tmp_path)
    directory.register_steps({"agent": {"noise": {"sigma": 0.4}}})
    directory.write_text("agent.csv", "")

    directory.register_steps({"agent": {"noise": {"sigma": 0.4, "theta": 0.2}}})
    with pytest.raises(InputError, match=r"noise\.sigma was 0\.4, and is now 0\.1"):
        directory.register_steps({"agent": {"noise": {"sigma": 0.1}}})

    assert directory.read_steps() == {"agent": {"noise.sigma": 0.4, "noise.theta": 0.2}}


def test_provenance_is_recorded_once_and_without_credentials(tmp_path):
    directory = RunDirectory(tmp_path)
    directory.register_steps({"agent": {}}, "s3://KEY:SECRET@bucket/scans?token=SECRET")
    directory.write_text("agent.csv", "")
    manifest = json.loads((tmp_path / "run.json").read_text())
    provenance = manifest["provenance"]["agent"]
    assert (provenance["ticrl_version"], provenance["data"]) == (
        version("ticrl"),
        "s3://bucket/scans",
    )
    assert abs(date.fromisoformat(provenance["date"]) - date.today()).days <= 1

    provenance |= {"ticrl_version": "0.0.1", "date": "2020-01-01"}
    directory.write_text("run.json", json.dumps(manifest))
    directory.register_steps({"agent": {}, "score": {}}, "moved")

    actual = json.loads((tmp_path / "run.json").read_text())["provenance"]
    assert actual["agent"] == provenance
    assert actual["score"]["data"] == str(Path("moved").absolute())
