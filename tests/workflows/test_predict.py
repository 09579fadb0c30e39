"""Statuses and input types, with fitted models of each kind."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from PIL import Image
from skimage.data import coins

import ticrl
from tests.clusters import run_ticrl
from tests.docs.test_manual import DOCS, read_code_blocks
from ticrl.data.files import ReadErrorCode
from ticrl.data.synthetic import generate_pages
from ticrl.inference.orientation import OrientationModel
from ticrl.inference.safeguards import Safeguards
from ticrl.workflows import fit

pytestmark = pytest.mark.slow

BLANK_PAGE = np.full((300, 220), 255, np.uint8)
MEASURER = {"quality": "fast", "image_size": 64}
STUDENT = {"model": "cnn-small", "epochs": 6, "image_size": 48, "classifier": {"rounds": 3}}
SETTINGS = {
    "probe": {"model": "probe"},
    "student": STUDENT,
    "cascade": STUDENT | {"deliver": "cascade"},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """70 training, 60 validation and 30 test pages. Every fifth test page is rotated."""
    source = generate_pages(
        tmp_path_factory.mktemp("source"), page_count=160, num_classes=3, label_noise=0
    )
    directory = tmp_path_factory.mktemp("data")
    for index, path in enumerate(sorted(source.glob("*/*"), key=lambda path: path.name)):
        split = "train" if index < 70 else "val" if index < 130 else "test"
        destination = directory / split / path.parent.name / path.name
        destination.parent.mkdir(parents=True, exist_ok=True)
        if split == "test" and index % 5 == 0:
            Image.open(path).rotate(90, expand=True).save(destination)
        else:
            shutil.copy(path, destination)
    return directory


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    """Model kind -> (run directory, what `fit` computed for the test split)."""
    directory, deliver_model, results = tmp_path_factory.mktemp("runs"), fit.deliver_model, []

    def record_result(*arguments, **keywords):
        results.append(deliver_model(*arguments, **keywords))
        return results[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit, "deliver_model", record_result)
        for kind, settings in SETTINGS.items():
            ticrl.fit(data, directory / kind, measurer=MEASURER, thumbnails=False, **settings)
    return {
        kind: (directory / kind, result) for kind, result in zip(SETTINGS, results, strict=True)
    }


@pytest.fixture(scope="module")
def predictor(runs):
    return ticrl.Predictor.load(runs["cascade"][0])


@pytest.fixture(scope="module")
def paths(data):
    return sorted(data.glob("val/*/*"))[::10]


def encode_tiff(pages):
    images, stream = [Image.fromarray(np.asarray(page)) for page in pages], io.BytesIO()
    images[0].save(stream, "TIFF", save_all=True, append_images=images[1:])
    return stream.getvalue()


@pytest.mark.parametrize("kind", SETTINGS)
def test_blank_and_foreign_pages_have_a_status_and_no_label(runs, paths, kind):
    table = ticrl.Predictor.load(runs[kind][0]).predict([BLANK_PAGE, coins(), *paths])
    assert table["status"].tolist() == ["blank", "unknown"] + ["ok"] * len(paths)
    assert table["label"].isna().equals(table["status"] != "ok")
    assert table["top_label"].notna().all()


@pytest.mark.parametrize("kind", SETTINGS)
def test_fit_evaluates_the_test_split_as_predict_does(runs, data, kind):
    run, delivered = runs[kind]
    pages = pd.read_csv(run / "pages.csv").query("split == 'test'")
    table = ticrl.predict(run, [data / path for path in pages["path"]])
    assert table["top_label"].tolist() == pages["predicted_label"].tolist()
    assert table["status"].tolist() == delivered.statuses.tolist()
    np.testing.assert_allclose(table["confidence"], delivered.probabilities.max(1), atol=0.03)


@pytest.mark.parametrize("rotation", [1, 2, 3])
def test_rotated_pages_have_the_probabilities_of_upright_ones(predictor, paths, rotation):
    pages = [np.asarray(Image.open(path)) for path in paths]
    actual = predictor.predict_proba([np.rot90(page, rotation) for page in pages])
    np.testing.assert_allclose(actual, predictor.predict_proba(pages), atol=0.01)


def test_probe_detects_foreign_pages_with_a_small_validation_split(data, tmp_path, monkeypatch):
    monkeypatch.setattr(OrientationModel, "fit", lambda *_, **__: None)
    subset = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("test"))
    new_pages = [data / p.relative_to(subset) for p in sorted(subset.glob("val/*/*"))]
    new_pages = [path for index, path in enumerate(new_pages) if index % 6]
    for path in new_pages:
        (subset / path.relative_to(data)).unlink()
    ticrl.fit(subset, tmp_path / "run", model="probe", measurer=MEASURER, thumbnails=False)
    assert (pd.read_csv(tmp_path / "run" / "pages.csv")["split"] == "val").sum() <= 10
    table = ticrl.Predictor.load(tmp_path / "run").predict([coins(), *new_pages])
    assert table["status"].tolist() == ["unknown"] + ["ok"] * 50


@pytest.mark.parametrize("kind", ["probe", "student"])
def test_held_out_predictions_include_orientation_correction(runs, data, tmp_path, kind):
    """The validation pages are rotated, and the orientation model restores them."""
    shutil.copytree(data, tmp_path / "data")
    for path in tmp_path.glob("data/val/*/*"):
        Image.open(path).rotate(180).save(path.with_suffix(".png"))
        path.unlink()
    expected, calls = Safeguards.from_spec(runs[kind][1].model.safeguards), []

    def reuse_orientation(*_, val_labels):
        calls.append(val_labels)
        # Without a margin, it also restores the pages that it is unsure about.
        return replace(expected.orientation, min_margin=0.0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OrientationModel, "fit", reuse_orientation)
        run, settings = tmp_path / "run", SETTINGS[kind]
        result = ticrl.fit(tmp_path / "data", run, measurer=MEASURER, thumbnails=False, **settings)
    table = ticrl.predict(run, tmp_path / "data" / "val")
    is_correct = table["top_label"] == table["path"].str.split("/").str[-2]
    actual = Safeguards.from_spec(ticrl.Predictor.load(run).classifier.safeguards)
    assert len(*calls) == len(table)
    assert result.val_accuracy == pytest.approx(is_correct.mean(), abs=0.05)
    if kind == "student":
        confidences = table.query("status == 'ok'")["confidence"]
        np.testing.assert_allclose(actual.held_out.confidences, confidences, atol=2e-3)
    else:
        assert actual.novelty.max_distance == pytest.approx(expected.novelty.max_distance, rel=0.1)


def test_model_without_safeguards_withholds_nothing(predictor):
    model = replace(predictor.classifier, safeguards=None)
    assert set(ticrl.Predictor(model).predict([BLANK_PAGE, coins()])["status"]) == {"ok"}
    with pytest.raises(ticrl.InputError, match="needs held-out predictions"):
        ticrl.Predictor(model, target_precision=0.9)


def test_all_input_types_give_the_same_row(predictor, paths, tmp_path, capfd):
    image = Image.open(paths[0]).convert("L")
    image.save(path := tmp_path / "page.png")
    array = np.asarray(image)
    exif = Image.Exif()
    exif[274] = 2
    image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / "mirrored.png", exif=exif)
    inputs = [path, str(path), path.read_bytes(), image, image.convert("RGBA"), image.convert("P")]
    inputs += [Image.open(tmp_path / "mirrored.png"), array, array[..., None], array / 255]
    inputs += [array.astype(np.uint16) * 257, array.astype(int), array[None]]
    expected = predictor.predict_proba(path)
    for item in inputs:
        np.testing.assert_allclose(predictor.predict_proba(item), expected, atol=1e-3)
    table = predictor.predict(iter(inputs))
    assert table["path"].tolist()[1:3] == [str(path), "<input 2>"]
    assert table["label"].tolist() == [predictor.classes[expected.argmax()]] * len(inputs)
    assert predictor.predict([]).dtypes.equals(table.dtypes)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (None, "got NoneType"),
        (io.BytesIO(b"text"), "got BytesIO"),
        (b"text", "<input 0>: unsupported format"),
        (np.zeros(5), "expected the shape"),
        (np.zeros((0, 5)), "expected the shape"),
        (np.full((9, 9), np.nan), "expected pixel values"),
        ("missing.png", "no file or directory"),
    ],
)
def test_invalid_input_raises_input_error(predictor, item, message):
    with pytest.raises(ticrl.InputError, match=message):
        predictor.predict(item)


def test_predict_many_has_one_entry_per_input(predictor, paths):
    document = encode_tiff(map(Image.open, paths[:3]))
    first, error, last = predictor.predict_many([document, b"", paths[0]])
    assert error.code is ReadErrorCode.EMPTY
    assert_frame_equal(first, predictor.predict(document), atol=2e-4)
    assert_frame_equal(last, predictor.predict(paths[0]), atol=2e-4)
    assert first["page"].tolist() == [1, 2, 3]


def test_threads_share_a_predictor(predictor, paths):
    with ThreadPoolExecutor(4) as executor:
        actual = np.vstack(list(executor.map(predictor.predict_proba, paths * 3)))
    np.testing.assert_allclose(actual, predictor.predict_proba(paths * 3), atol=1e-4)


def test_per_file_ignores_blank_pages(predictor, paths):
    page = Image.open(paths[0])
    files = [
        [BLANK_PAGE, page, BLANK_PAGE],
        [BLANK_PAGE] * 2,
        [BLANK_PAGE, coins()],
        [page, coins()],
    ]
    table = replace(predictor, per_file=True).predict(map(encode_tiff, files))
    expected = predictor.predict(page)
    assert table["status"].tolist() == ["ok", "blank", "unknown", "ok"]
    assert table["confidence"][0] == pytest.approx(expected["confidence"][0], abs=2e-4)
    assert table["page"].isna().all()


def test_command_has_top_k_and_target_precision(runs, paths, capsys):
    run = runs["probe"][0]
    assert run_ticrl("predict", run, *paths, "--top-k", 5, "--target-precision", 0.8) == 0
    stdout, stderr = capsys.readouterr()
    table = pd.read_csv(io.StringIO(stdout))
    assert stdout.startswith(
        "path,page,label,confidence,top2_label,top2_confidence,top3_label,top3_confidence,"
        "status,top_label\n"
    )
    confidences = table.filter(like="confidence").to_numpy()
    np.testing.assert_allclose(confidences.sum(1), 1, atol=2e-4)
    assert (np.diff(confidences) <= 0).all()
    assert (table.filter(like="_label").nunique(axis=1) == 3).all()
    assert "A precision of 0.8 needs a confidence of at least" in stderr

    assert run_ticrl("predict", run, *paths, "--target-precision", 0.99) == 2
    assert "needs at least 299" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [{"top_k": 0}, {"top_k": 1.5}, {"target_precision": 1}, {"min_confidence": 95}]
)
def test_invalid_option_is_named(options):
    with pytest.raises(ticrl.InputError, match=f"{next(iter(options))} must be"):
        ticrl.Predictor.load("missing", **options)


def test_documented_example_runs(runs, paths, tmp_path, monkeypatch):
    (code,) = read_code_blocks(DOCS / "prediction.md", "python")
    monkeypatch.chdir(tmp_path)
    for name in ("runs", "inbox"):
        (tmp_path / name).mkdir()
    (tmp_path / "runs" / "scans").symlink_to(runs["student"][0])
    shutil.copy(paths[0], "inbox/scan.jpg")
    exec(code, namespace := {"ticrl": ticrl})
    expected = namespace["predictor"].classes[namespace["probabilities"].argmax()]
    assert namespace["table"]["label"].tolist() == [expected] * 2


def test_ocr_gets_the_upright_page_at_full_size(runs, paths, monkeypatch):
    student, ocr_inputs = ticrl.Predictor.load(runs["student"][0]), []
    monkeypatch.setattr(ticrl.Predictor, "ocr_language", "eng")
    monkeypatch.setattr(
        "ticrl.inference.predictor.recognize_words", lambda page, _: ocr_inputs.append(page)
    )
    page = np.asarray(Image.open(paths[0]).convert("L"))
    list(student._iter_samples(np.rot90(page)))
    np.testing.assert_array_equal(ocr_inputs, [page])
