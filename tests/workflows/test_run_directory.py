"""An output directory never mixes or overwrites the results of different runs."""

import shutil

import pytest

import ticrl
from tests.pipeline import TINY_SETTINGS
from ticrl.storage.tables import read_table
from ticrl.workflows import fit

pytestmark = pytest.mark.slow


def build_settings(**classifier):
    """Return settings for one epoch, with `classifier` overriding the classifier's."""
    return TINY_SETTINGS | {"classifier": TINY_SETTINGS["classifier"] | {"epochs": 1} | classifier}


def test_diverged_fit_can_be_retried_and_later_agent_is_rejected(scans, tmp_path):
    with pytest.raises(ticrl.InputError, match="Lower classifier"):
        ticrl.fit(scans, tmp_path, **build_settings(learning_rate=1e30))
    result = ticrl.fit(scans, tmp_path, **build_settings())
    assert result.page_views == (read_table(tmp_path / "splits.csv")["split"] == "train").sum()

    with pytest.raises(ticrl.InputError, match="trained with another policy"):
        ticrl.run(scans, tmp_path, **build_settings())
    assert not (tmp_path / "policy.safetensors").exists()


def test_truncated_model_is_trained_again(scans, tmp_path):
    ticrl.fit(scans, tmp_path, **build_settings())
    content = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(content[:-100])
    ticrl.fit(scans, tmp_path, **build_settings())
    assert (tmp_path / "model.safetensors").read_bytes() == content


def test_out_and_cache_are_validated_before_data(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(ticrl.InputError, match=r"Cannot write to .*/file/run"):
        ticrl.fit("missing-data", tmp_path / "file/run")
    monkeypatch.setenv("TICRL_CACHE", str(tmp_path / "file"))
    with pytest.raises(ticrl.InputError, match="Set TICRL_CACHE"):
        ticrl.fit("missing-data", tmp_path / "run")


def test_output_inside_data_directory_is_not_read_as_data(scans, tmp_path):
    data = shutil.copytree(scans, tmp_path / "data")
    first, second = (ticrl.score(data, data / "runs/first", **TINY_SETTINGS) for _ in range(2))
    assert second.equals(first)
    assert len(read_table(data / "runs/first/skipped.csv")) == 1

    for out in (data, data / first["label"][0]):
        with pytest.raises(ticrl.InputError, match="is inside the data directory"):
            ticrl.score(data, out, **TINY_SETTINGS)
    assert ticrl.score(data, tmp_path / "out", **TINY_SETTINGS).equals(first)


def test_data_modified_during_command_is_rejected(scans, tmp_path, monkeypatch):
    data = shutil.copytree(scans, tmp_path / "data")
    write_scores = fit.write_scores

    def delete_file_and_write_scores(*arguments):
        min(data.glob("*/[!c]*")).unlink()
        return write_scores(*arguments)

    monkeypatch.setattr(fit, "write_scores", delete_file_and_write_scores)
    with pytest.raises(ticrl.InputError, match="changed while this command ran"):
        ticrl.fit(data, tmp_path / "out", **build_settings(image_size=232))


def test_policy_must_match_control_settings_except_start(scans, tmp_path):
    with pytest.raises(ticrl.InputError, match=r"agent\.control\.max_step = 0\.04, not 0\.01"):
        ticrl.fit(scans, tmp_path, preset="paper")
    ticrl.fit(scans, tmp_path, **build_settings() | {"agent": {"control": {"start": 0.4}}})
    assert read_table(tmp_path / "history.csv")["threshold"][0] == 0.4


def test_existing_report_is_not_overwritten(scans, tmp_path):
    (tmp_path / "report.html").write_text("user content")
    with pytest.raises(ticrl.InputError, match=r"already contains report\.html"):
        ticrl.fit(scans, tmp_path, **build_settings())
