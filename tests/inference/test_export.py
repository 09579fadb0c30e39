"""Train each architecture, export it, and load the export with the target library."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image

import ticrl
from tests.clusters import run_ticrl
from tests.models import tiny_models
from tests.pipeline import TINY_SETTINGS
from ticrl.data.ocr import decode_words, recognize_words
from ticrl.models.factory import create_model, load_model_spec
from ticrl.training.classifier import Classifier

pytestmark = pytest.mark.slow
requires_tesseract = pytest.mark.skipif(not shutil.which("tesseract"), reason="requires tesseract")


@pytest.fixture(scope="module")
def text_dataset(tmp_path_factory):
    return tiny_models.write_text_dataset(tmp_path_factory.mktemp("text"))


def fit_model(data, save_model, directory, **settings):
    """Fit, then delete the pretrained model's directory, on which the run must not depend."""
    settings |= {"model": str(save_model(directory / "model")), "head_factor": 1, "rounds": 3}
    result = ticrl.fit(
        data, directory / "run", classifier=settings, measurer=TINY_SETTINGS["measurer"]
    )
    shutil.rmtree(directory / "model")
    return directory / "run", result


def read_images(predictions, image_size=None):
    return np.stack([ticrl.read_pages(path, image_size)[0] for path in predictions["path"]])


def assert_predictions_match(probabilities, classes, predictions, tolerance=1e-3):
    labels = [classes[index] for index in probabilities.argmax(1)]
    assert labels == predictions["top_label"].tolist()
    np.testing.assert_allclose(probabilities.max(1), predictions["confidence"], atol=tolerance)


def export_and_run_onnx(run, predictions, **inputs):
    assert run_ticrl("export", run) == 0
    session = onnxruntime.InferenceSession(run / "onnx" / "model.onnx")
    inputs["pages"] = read_images(predictions, session.get_inputs()[0].shape[1])
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    return session.run(None, inputs)[0], classes


def load_processor_and_inputs(directory, predictions, **kwargs):
    processor = transformers.AutoProcessor.from_pretrained(directory, **kwargs)
    ocr_results = [decode_words(recognize_words(page, "eng")) for page in read_images(predictions)]
    words, boxes = map(list, zip(*ocr_results, strict=True))
    images = list(map(Image.fromarray, read_images(predictions, 32)))
    return processor, images, words, boxes


def test_cnn_exports_to_onnx_without_overwriting_files(finished_run, scans, tmp_path):
    shutil.copy(finished_run / "model.safetensors", tmp_path)
    predictions = ticrl.predict(tmp_path, scans)
    probabilities, classes = export_and_run_onnx(tmp_path, predictions)
    # The graph resizes from 224 px, and rounds some halves of a gray level unlike OpenCV.
    has_margin = (predictions["confidence"] > 0.52).to_numpy()
    assert has_margin.mean() > 0.9
    assert_predictions_match(probabilities[has_margin], classes, predictions[has_margin], 0.02)
    assert b"site-packages" not in (tmp_path / "onnx" / "model.onnx").read_bytes()

    (tmp_path / "model.onnx").write_text("user file")
    assert run_ticrl("export", tmp_path, "--out", tmp_path) == 2
    assert (tmp_path / "model.onnx").read_text() == "user file"
    assert run_ticrl("export", tmp_path, "--to", "transformers") == 2


def test_dit_trains_and_its_exports_reproduce_predictions(ray_cluster, tmp_path):
    data = tiny_models.write_bar_dataset(tmp_path / "data")
    settings = {"learning_rate": 1e-3, "epochs": 15, "batch_size": 8}
    run, result = fit_model(data, tiny_models.save_dit, tmp_path, **settings)
    assert result.test_accuracy == 1
    predictions = ticrl.predict(run, data)
    images = read_images(predictions, 32)

    directory = ticrl.export(run, to="transformers")
    model = transformers.AutoModelForImageClassification.from_pretrained(directory)
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    logits = model(**processor(list(map(Image.fromarray, images)), return_tensors="pt")).logits
    probabilities = logits.softmax(1).numpy(force=True)
    assert_predictions_match(probabilities, model.config.id2label, predictions)
    assert_predictions_match(*export_and_run_onnx(run, predictions), predictions)


@requires_tesseract
def test_layoutlmv3_trains_on_cached_ocr_and_its_exports_reproduce_predictions(
    ray_cluster, text_dataset, tmp_path, monkeypatch
):
    settings = {"learning_rate": 3e-3, "epochs": 20, "batch_size": 8}
    save_model = tiny_models.save_layoutlmv3
    run, result = fit_model(text_dataset, save_model, tmp_path / "first", **settings)
    assert result.test_accuracy == 1
    with monkeypatch.context() as patch:
        patch.setattr("ticrl.data.ocr.recognize_words", None)
        _, second_result = fit_model(text_dataset, save_model, tmp_path / "second", **settings)
    assert second_result.val_accuracy == result.val_accuracy

    predictions = ticrl.predict(run, *text_dataset.glob("*/[012].png"))
    directory = ticrl.export(run, to="transformers")
    processor, images, words, boxes = load_processor_and_inputs(
        directory, predictions, apply_ocr=False
    )
    assert processor.image_processor.ocr_lang == "eng"
    inputs = processor(images, words, boxes=boxes, padding="max_length", return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    probabilities = model(**inputs).logits.softmax(1).numpy(force=True)
    assert_predictions_match(probabilities, model.config.id2label, predictions)
    tokens = np.dstack([inputs[name] for name in ("input_ids", "attention_mask", "bbox")])
    outputs = export_and_run_onnx(run, predictions, tokens=tokens.astype(np.int32))
    assert_predictions_match(*outputs, predictions)


@requires_tesseract
def test_udop_trains_and_exports_only_to_transformers(
    ray_cluster, text_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr("ticrl.models.hf_models.MAX_WORDS", 32)
    settings = {"learning_rate": 5e-3, "epochs": 30}
    run, result = fit_model(text_dataset, tiny_models.save_udop, tmp_path, **settings)
    assert result.test_accuracy == 1

    predictions = ticrl.predict(run, *text_dataset.glob("*/[012].png"))
    directory = ticrl.export(run, to="transformers")
    processor, images, words, boxes = load_processor_and_inputs(directory, predictions)
    boxes = [(np.array(page_boxes) / 1000).tolist() for page_boxes in boxes]
    inputs = processor(
        images, text=words, boxes=boxes, padding="max_length", max_length=32, return_tensors="pt"
    )
    model = transformers.UdopForConditionalGeneration.from_pretrained(directory)
    logits = model(**inputs, decoder_input_ids=torch.zeros(len(predictions), 1, dtype=int)).logits
    class_indices = logits[:, 0, -model.config.num_labels :].argmax(1).tolist()
    assert [model.config.id2label[i] for i in class_indices] == predictions["top_label"].tolist()
    assert run_ticrl("export", run) == 2


def test_udop_processor_returns_boxes_in_the_range_of_the_model(tmp_path):
    spec = load_model_spec(str(tiny_models.save_udop(tmp_path / "model")), 32, 2)
    classifier = Classifier(create_model(spec), spec.architecture, ["a", "b"], 32, 224, 1.0)
    (tmp_path / "model.safetensors").write_bytes(classifier.to_bytes())
    processor = transformers.AutoProcessor.from_pretrained(
        ticrl.export(tmp_path, to="transformers")
    )
    box = [0.125, 0.25, 0.5, 0.75]
    inputs = processor(Image.new("L", (32, 32)), text=["x"], boxes=[box], return_tensors="pt")
    assert inputs["bbox"][0, -2:].tolist() == [box, [1] * 4]


def test_missing_tesseract_or_language_fails_before_any_output(text_dataset, tmp_path, monkeypatch):
    model_directory = tiny_models.save_layoutlmv3(tmp_path / "model")
    settings = {"model": str(model_directory), "ocr_language": "xyz"}
    with pytest.raises(ticrl.InputError, match=r"(?i)tesseract"):
        ticrl.fit(text_dataset, tmp_path / "run", classifier=settings)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ticrl.InputError, match="apt install tesseract-ocr"):
        ticrl.fit(text_dataset, tmp_path / "run", classifier=settings)
    assert not (tmp_path / "run").exists()
