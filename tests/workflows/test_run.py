"""The workflows and their commands, end to end."""

import io
import json
import shutil
import stat

import numpy as np
import pandas as pd
import pytest

import ticrl
from tests.clusters import run_python, run_ticrl
from tests.pipeline import TINY_SETTINGS, build_flags
from ticrl.data.synthetic import generate_pages
from ticrl.models.hub import DEFAULT_MODEL, resolve_model_directory
from ticrl.storage.cache import get_cache_root
from ticrl.storage.tables import read_table


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_run_writes_scores_policy_and_classifier(finished_run):
    scores = read_table(finished_run / "scores.csv")
    skipped = read_table(finished_run / "skipped.csv")
    result = json.loads((finished_run / "result.json").read_text())
    is_train = scores["split"] == "train"

    assert list(scores.columns[:5]) == ["path", "page", "label", "split", "difficulty"]
    assert len(scores) == 180
    assert scores["difficulty"].notna().equals(is_train)
    assert skipped["path"].str.contains("cut-off").tolist() == [True]
    assert result["page_views"] == 12 * is_train.sum()
    assert result["test_accuracy"] > 0.6
    assert read_table(finished_run / "agent.csv")["chosen"].sum() == 1
    assert not list(finished_run.glob("*.checkpoint"))

    history = read_table(finished_run / "history.csv")
    scheduler = ticrl.Scheduler.load(
        finished_run / "policy.safetensors", start=history["threshold"][0]
    )
    metrics = history[["train_loss", "val_loss", "train_accuracy", "val_accuracy"]]
    replayed = [scheduler.step(**row) for row in metrics.to_dict("records")]
    assert replayed[:-1] == history["threshold"][1:].tolist()

    pages = scores[is_train].reset_index()
    sampler = ticrl.CurriculumSampler(
        pages, finished_run, paths=pages["path"], scheduler=ticrl.Scheduler.load(start=0.5)
    )
    assert sampler.selected().tolist() == pages.index[pages["admitted_at"] <= 0.5].tolist()


def test_separate_commands_with_one_worker_write_same_files_as_run(finished_run, scans, tmp_path):
    for command in ("score", "agent", "fit"):
        assert run_ticrl(command, scans, "--out", tmp_path, "--workers", 1, *build_flags()) == 0
    for name in (
        "scores.csv",
        "agent.csv",
        "policy.safetensors",
        "history.csv",
        "model.safetensors",
    ):
        assert (tmp_path / name).read_bytes() == (finished_run / name).read_bytes(), name


def test_cached_scoring_needs_no_decoding_ray_or_torch(finished_run, scans, tmp_path):
    program = (
        "import sys, ticrl, ticrl.runtime.context as context; context.RayContext.connect = None;"
        "measurer = {'quality': 'fast', 'image_size': 64, 'draw': 3};"
        "ticrl.score(*sys.argv[1:], seed=5, label_noise=0.2, measurer=measurer);"
        "print('torch' in sys.modules)"
    )
    shards = set(get_cache_root().local.glob("[ep]*/*"))
    process = run_python("-c", program, scans, tmp_path)
    assert process.stdout == "False\n", process.stderr
    assert "1 skipped" in process.stderr
    assert set(get_cache_root().local.glob("[ep]*/*")) == shards


def test_scores_depend_only_on_training_pages(finished_run, scans, tmp_path):
    table = read_table(finished_run / "splits.csv")
    held_out = table["split"] != "train"
    table.loc[held_out, "label"] = table.loc[held_out, "label"].to_numpy()[::-1]
    table = table.assign(path=f"{scans}/" + table["path"]).drop(table.index[held_out][::2])
    table.to_csv(tmp_path / "labels.csv", index=False)

    scores = ticrl.score(tmp_path / "labels.csv", tmp_path / "out", **TINY_SETTINGS)
    scores = scores.query("split == 'train'")

    expected = read_table(finished_run / "scores.csv").query("split == 'train'")
    np.testing.assert_array_equal(scores.iloc[:, 4:11], expected.iloc[:, 4:11])


def test_repeated_run_changes_no_file_and_different_run_is_rejected(finished_run, scans, capsys):
    before = read_files(finished_run)
    assert run_ticrl("run", scans, "--out", finished_run, *build_flags()) == 0
    assert run_ticrl("run", scans, "--out", finished_run, *build_flags(noise={"sigma": 0.1})) == 2
    assert "noise.sigma was 0.4, and is now 0.1" in capsys.readouterr().err
    assert run_ticrl("fit", scans, "--out", finished_run, "--seed", 1, *build_flags()) == 2
    assert read_files(finished_run) == before


def test_existing_scores_file_is_not_overwritten(finished_run, scans, tmp_path):
    (tmp_path / "scores.csv").write_text("user content")
    with pytest.raises(ticrl.InputError, match=r"already contains scores\.csv"):
        ticrl.score(scans, tmp_path, **TINY_SETTINGS)
    assert (tmp_path / "scores.csv").read_text() == "user content"


def test_predict_matches_test_predictions_and_logs_skipped_files(finished_run, scans, capsys):
    assert run_ticrl("predict", finished_run, scans) == 0
    stdout, stderr = capsys.readouterr()
    table = pd.read_csv(io.StringIO(stdout))
    test_pages = read_table(finished_run / "pages.csv").query("split == 'test'")
    labels = table.set_index("path").loc[f"{scans}/" + test_pages["path"], "label"]

    assert list(table.columns) == ["path", "page", "label", "confidence", "status", "top_label"]
    assert labels.tolist() == test_pages["predicted_label"].tolist()
    assert "cut-off" in stderr
    assert "180 of 181 files, 1 skipped" in stderr
    accuracy = (table["path"].str.split("/").str[-2] == table["label"]).mean()
    assert table["confidence"].mean() == pytest.approx(accuracy, abs=0.15)


def test_predict_per_file_and_min_confidence(finished_run, scans, tmp_path):
    from PIL import Image

    class_directories = sorted(path for path in scans.iterdir() if path.is_dir())
    pages = [Image.open(max(class_directories[index].glob("[!c]*"))) for index in (0, 1, 1)]
    pages[0].save(tmp_path / "=three.tif", save_all=True, append_images=pages[1:])

    per_page = ticrl.predict(finished_run, tmp_path)
    per_file = ticrl.predict(finished_run, tmp_path, per_file=True)
    assert per_page["page"].tolist() == [1, 2, 3]
    assert per_file["label"].tolist() == [per_page["label"][1]]

    unfiltered = ticrl.predict(finished_run, scans)
    median_confidence = unfiltered["confidence"].median()
    is_withheld = ticrl.predict(finished_run, scans, min_confidence=median_confidence)[
        "label"
    ].isna()
    assert is_withheld.equals(unfiltered["confidence"] < median_confidence)
    assert len(unfiltered.attrs["skipped"]) == 1


def test_distributed_predict_resumes_and_equals_local_predict(
    finished_run, scans, tmp_path, monkeypatch
):
    from ticrl.distributed import batch_jobs

    monkeypatch.setattr("ticrl.workflows.predict._FILES_PER_PART", 50)
    predict_on_ray, part_counts = batch_jobs.predict_on_ray, []

    def interrupt_first_call(predictor, parts, pool):
        part_counts.append(len(parts))
        for index, result in enumerate(predict_on_ray(predictor, parts, pool)):
            if len(part_counts) == 1 and index == 3:
                raise ticrl.InputError("stopped")
            yield result

    monkeypatch.setattr(batch_jobs, "predict_on_ray", interrupt_first_call)
    exit_codes = [run_ticrl("predict", finished_run, scans, "--out", tmp_path) for _ in range(3)]

    assert (exit_codes, part_counts) == ([2, 0, 0], [4, 1])
    actual = read_table(tmp_path / "predictions.csv")
    expected = ticrl.predict(finished_run, scans)
    pd.testing.assert_frame_equal(actual, expected, atol=2e-4, check_dtype=False)
    assert len(read_table(tmp_path / "skipped.csv")) == 1


def test_audit_finds_wrong_label_and_duplicate_without_modifying_data(
    finished_run, scans, tmp_path
):
    data = shutil.copytree(scans, tmp_path / "data")
    easiest = read_table(finished_run / "scores.csv").nsmallest(6, "loss")
    moved, copied = easiest.iloc[0], easiest.iloc[-1]
    wrong_class = next(path for path in data.iterdir() if path.name != moved["label"])
    (data / moved["path"]).rename(wrong_class / "moved.jpg")
    shutil.copy(data / copied["path"], data / copied["label"] / "zz-copy.jpg")
    before = {path: path.stat().st_ctime_ns for path in data.rglob("*")}

    findings = ticrl.audit(data, tmp_path / "out", **TINY_SETTINGS).set_index(["kind", "path"])

    assert (
        findings.loc[("wrong-label", f"{wrong_class.name}/moved.jpg"), "suggested_label"]
        == moved["label"]
    )
    assert (
        findings.loc[("duplicate", f"{copied['label']}/zz-copy.jpg"), "other_path"]
        == copied["path"]
    )
    assert {path: path.stat().st_ctime_ns for path in data.rglob("*")} == before


def test_compare_pairs_seeds_at_equal_views_and_extends_results(
    finished_run, scans, tmp_path, capsys
):
    options = TINY_SETTINGS | {
        "label_noise": 0.3,
        "classifier": TINY_SETTINGS["classifier"] | {"epochs": 2},
    }
    first = ticrl.compare(scans, tmp_path, schedules=["standard"], seeds=2, **options)
    extended = ticrl.compare(scans, tmp_path, schedules=["ceiling", "standard"], seeds=2, **options)

    assert list(extended.columns[:4]) == ["schedule", "seed", "test_accuracy", "page_views"]
    assert extended.iloc[:2].equals(first)
    assert (extended.groupby("seed")["page_views"].nunique() == 1).all()
    assert (extended["pages_used"][2:].to_numpy() < first["pages_used"]).all()
    assert len(read_table(tmp_path / "results.csv")) == 4
    assert "probe" in capsys.readouterr().out


@pytest.mark.slow
def test_cache_is_private_and_can_be_listed_and_cleared(scans, tmp_path, monkeypatch, capsys):
    from ticrl.data.dataset import load_dataset

    monkeypatch.setenv("TICRL_CACHE", str(tmp_path))
    (tmp_path / "unrelated.txt").write_text("kept")
    load_dataset(scans)
    assert stat.S_IMODE(get_cache_root().local.stat().st_mode) == 0o700

    assert run_ticrl("cache", "list") == 0
    assert "MB" in capsys.readouterr().out
    assert run_ticrl("cache", "clear") == 0
    assert [path.name for path in tmp_path.iterdir()] == ["unrelated.txt"]


def test_paper_preset_runs_end_to_end(ray_cluster, tmp_path):
    scans = generate_pages(tmp_path / "scans", page_count=45, num_classes=3, seed=2)
    small_model = {"model": "cnn-small", "image_size": 32, "epochs": 4, "batch_size": 4}
    # One model directory substitutes for both of the paper's encoders.
    weights = resolve_model_directory(DEFAULT_MODEL)
    measurer = {"backbone": weights, "loss_backbone": weights}
    options = {"learner": small_model, "classifier": small_model, "measurer": measurer, "cycles": 2}
    result = ticrl.run(scans, tmp_path / "out", preset="paper", workers=1, **options)

    history = read_table(tmp_path / "out/history.csv")
    train_size = result.page_views / 4
    assert history["threshold"][0] == 0.5
    assert 0 < history["threshold"].diff().abs().max() <= 0.01
    # A round is one pass over the selected pages.
    assert history["page_views"][0] == round(history["share"][0] * train_size)
    assert "val_accuracy" not in read_table(tmp_path / "out/agent.csv")
