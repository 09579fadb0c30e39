"""The orientation model, and the ONNX export of resizing and orientation correction."""

import json
import re
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import ticrl
from tests.inference.test_cascade import build_model, save_model
from ticrl.data.synthetic import render_page
from ticrl.inference.orientation import OrientationModel
from ticrl.inference.orientation_features import extract_features, rotate_features
from ticrl.inference.safeguards import Safeguards


def create_pages(count, seed, classes=("letter", "invoice", "form")):
    rng = np.random.default_rng(seed)
    pages = (render_page(classes[index % len(classes)], rng) for index in range(count))
    return np.stack([cv2.resize(page, (224, 224), interpolation=cv2.INTER_AREA) for page in pages])


def rotate_pages(pages, rotation):
    return np.rot90(pages, rotation, (1, 2))


def compute_correction_rates(model, pages):
    """Return the fraction of `pages` that `model` restores, for each rotation."""
    corrected = (model.correct_images(rotate_pages(pages, rotation)) for rotation in range(4))
    return np.array([(images == pages).all((1, 2)).mean() for images in corrected])


@pytest.fixture(scope="module")
def orientation():
    return OrientationModel.fit(create_pages(90, 0), create_pages(30, 1), seed=0)


@pytest.mark.parametrize("rotation", [1, 2, 3])
def test_features_of_rotated_page_equal_rotated_features(rotation):
    pages = torch.tensor(create_pages(2, 0))
    actual = extract_features(pages.rot90(rotation, (1, 2))).flatten(1, 2)
    expected = rotate_features(extract_features(pages), rotation)
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.slow
def test_rotated_pages_are_restored_and_upright_pages_are_unchanged(orientation):
    rates = compute_correction_rates(orientation, create_pages(24, 2))
    assert rates[0] == 1
    assert rates.min() >= 0.9


@pytest.mark.slow
def test_restored_model_accepts_rgb_larger_blank_and_no_pages(orientation):
    model = OrientationModel.from_spec(orientation.to_spec())
    pages = create_pages(3, 2)
    for images in (pages[..., None].repeat(3, 3), pages.repeat(2, 1).repeat(2, 2)):
        np.testing.assert_array_equal(model.correct_images(rotate_pages(images, 1)), images)
    blank_pages = np.array([0, 255], np.uint8)[:, None, None].repeat(224, 1).repeat(224, 2)
    assert model.predict_rotations(blank_pages).tolist() == [0, 0]
    assert model.correct_images(pages[:0]).shape == (0, 224, 224)


@pytest.mark.slow
def test_fit_is_deterministic_and_preserves_global_rng(orientation):
    rng_state = torch.get_rng_state()
    spec = OrientationModel.fit(create_pages(90, 0), create_pages(30, 1), seed=0).to_spec()
    OrientationModel.from_spec(spec)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert spec.architecture == orientation.to_spec().architecture
    np.testing.assert_equal(spec.weights, orientation.to_spec().weights)
    assert sum(array.nbytes for array in spec.weights.values()) < 150_000


@pytest.mark.slow
def test_fit_tolerates_sideways_pages_and_a_landscape_class():
    def create_split(count, seed, *, has_sideways_pages):
        portrait = create_pages(count, seed)
        if has_sideways_pages:
            portrait[::10] = rotate_pages(portrait[::10], 1)
        return np.vstack([portrait, rotate_pages(create_pages(count // 3, seed, ["note"]), 1)])

    train, val = (create_split(*args, has_sideways_pages=True) for args in ((120, 0), (45, 1)))
    model = OrientationModel.fit(train, val, seed=0)
    rates = compute_correction_rates(model, create_split(18, 2, has_sideways_pages=False))
    assert rates[0] >= 0.95
    assert rates.min() >= 0.75


@pytest.mark.slow
def test_fit_returns_none_without_a_common_orientation_or_with_few_pages():
    pages = create_pages(96, 0)
    assert OrientationModel.fit(pages, pages[:15], seed=0) is None
    mixed = np.stack([np.rot90(page, index) for index, page in enumerate(pages)])
    assert OrientationModel.fit(mixed[:64], mixed[64:], seed=0) is None


@pytest.mark.slow
def test_fit_returns_none_if_a_rare_class_is_a_rotation_of_another():
    train, labels = create_pages(90, 0), np.repeat([0, 1], [30, 3])
    val = np.vstack([create_pages(30, 1), rotate_pages(create_pages(3, 2), 2)])
    assert OrientationModel.fit(train, val, seed=0) is not None
    assert OrientationModel.fit(train, val, seed=0, val_labels=labels) is None


@pytest.mark.slow
def test_documented_onnx_programs_reproduce_predict(orientation, tmp_path, monkeypatch):
    model = build_model("classifier", tmp_path, color=False)[0]
    run = tmp_path / "runs" / "scans"
    run.mkdir(parents=True)
    save_model(replace(model, safeguards=Safeguards(orientation).to_spec()), run)
    directory = Path(ticrl.export(run))
    for name in ("model.onnx", "resize.onnx"):
        onnx.checker.check_model(directory / name, full_check=True)
    resize = onnxruntime.InferenceSession(directory / "resize.onnx")
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])

    paths, pages = [], []
    sizes = [(762, 1000), (224, 224), (150, 601), (90, 120)] * 2
    for index, (page, size) in enumerate(zip(create_pages(8, 2), sizes, strict=True)):
        pixels = np.rot90(cv2.resize(page, size), index)
        if index >= 4:
            pixels = (pixels[..., None] * [1, 0.9, 0.7]).astype(np.uint8)
        paths.append(tmp_path / f"{index}.png")
        Image.fromarray(pixels).save(paths[-1])
        pages += resize.run(None, {"image": np.atleast_3d(pixels)})
    pages = np.concatenate(pages)
    expected_pages = np.stack([ticrl.read_pages(path, 224)[0] for path in paths])
    np.testing.assert_allclose(pages.astype(int), expected_pages, atol=1)
    assert np.mean(pages == expected_pages) > 0.99
    assert set(orientation.predict_rotations(pages)) == {0, 1, 2, 3}
    expected = ticrl.Predictor.load(run).predict_proba(paths)
    tolerance = 0.02 if torch.cuda.is_available() else 0.005
    np.testing.assert_allclose(session.run(None, {"pages": pages})[0], expected, atol=tolerance)

    monkeypatch.chdir(tmp_path)
    Path("inbox").mkdir()
    with Image.open(paths[5]) as image:
        image.resize((1000, 1000)).save("inbox/scan.jpg")
    (probabilities,) = ticrl.Predictor.load(run).predict_proba("inbox/scan.jpg")
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    programs = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert len(programs) == 2
    for program in programs:
        exec(program, namespace := {})
        assert namespace["labels"] == [classes[probabilities.argmax()]]
        np.testing.assert_allclose(namespace["probabilities"][0], probabilities, atol=0.02)
