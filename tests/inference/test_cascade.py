import json
import pickle
import shutil
from dataclasses import replace

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from scipy.special import softmax

import ticrl
from tests.models import tiny_models
from ticrl.data.transforms import resize_images
from ticrl.inference.cascade import Cascade, TeacherModel, _fit_mixture_weights
from ticrl.inference.model_file import load_model
from ticrl.inference.predictor import Predictor
from ticrl.models.device import get_default_device
from ticrl.models.encoders import create_encoder, get_default_encoder_config
from ticrl.models.factory import create_model, load_model_spec
from ticrl.scoring.kernel_probe import KernelRidge
from ticrl.storage.serialization import dump_tensors, load_tensors
from ticrl.training.classifier import MODEL_FORMAT, Classifier
from ticrl.training.evaluation import compute_logits

CLASSES = ["blue", "green", "red"]
LABELS = np.arange(30) % 3
TOLERANCE = 0.02 if torch.cuda.is_available() else 1e-3


def create_pages(*, color):
    """Return pages of random blocks, tinted by class."""
    blocks = np.random.default_rng(0).integers(200, size=(len(LABELS), 7, 7, 1))
    tinted = blocks + 55 * np.eye(3, dtype=int)[LABELS, None, None]
    pages = tinted.astype(np.uint8).repeat(32, 1).repeat(32, 2)
    return pages if color else pages[..., 0].copy()


def create_student(directory, *, color):
    spec = load_model_spec(str(tiny_models.save_encoder(directory, "timm-ResNet")), 64, 3)
    return Classifier(create_model(spec), spec.architecture, CLASSES, 64, 224, 30.0, color)


def build_model(kind, directory, *, color):
    """Return (model, pages, teacher logits). The pretrained models' files are deleted."""
    pages = create_pages(color=color)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        student = create_student(directory / "student", color=color)
        directories = tiny_models.save_siglip(directory / "siglip", 2), directory / "student"
    if kind == "classifier":
        return student, pages, None
    configs = [
        replace(get_default_encoder_config(str(path), prefix=path.name), precision="float32")
        for path in directories
    ]
    embeddings = {}
    for config in configs:
        embeddings |= create_encoder(config).encode(pages)
    probe, _ = KernelRidge(embeddings, np.arange(len(pages))).fit_targets(np.eye(3)[LABELS])
    teacher_logits = probe.compute_logits(np.hstack(list(embeddings.values())))
    model = Cascade.calibrate(
        CLASSES,
        TeacherModel.create(configs, probe),
        student if kind == "cascade" else None,
        color=color,
        val_images=pages,
        val_teacher_logits=teacher_logits,
        val_labels=LABELS,
    )
    for path in directories:
        shutil.rmtree(path)
    if model.gate:
        # An untrained student would send every page to the teacher.
        threshold = float(np.median(student.predict_proba(pages).max(1)))
        model = replace(model, gate=replace(model.gate, min_confidence=threshold))
    return model, pages, teacher_logits


@pytest.fixture(scope="module")
def gray_cascade(tmp_path_factory):
    return build_model("cascade", tmp_path_factory.mktemp("cascade"), color=False)


def save_model(model, directory):
    (directory / "model.safetensors").write_bytes(model.to_bytes())
    return directory / "model.safetensors"


def test_teacher_module_equals_probe_on_encoder_outputs(gray_cascade):
    cascade, pages, teacher_logits = gray_cascade
    actual = compute_logits(cascade.teacher, pages, exact=True)
    np.testing.assert_allclose(actual, teacher_logits, atol=TOLERANCE)


def test_encoder_runs_only_on_gated_pages(gray_cascade):
    cascade, pages, teacher_logits = gray_cascade
    batch_sizes = []
    with cascade.teacher.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(*args))):
        combined, is_gated = cascade.predict_with_teacher_logits(pages, teacher_logits)
        cascade.predict_proba(pages[~is_gated])
        assert batch_sizes == []
        probabilities = cascade.predict_proba(pages)
    assert sum(batch_sizes) == is_gated.sum() == len(pages) // 2

    expected = cascade.student.predict_proba(pages)
    logits = cascade.student_weight * np.log(expected) + cascade.teacher_weight * teacher_logits
    expected[is_gated] = softmax(logits, axis=1)[is_gated]
    for actual in (combined, probabilities):
        np.testing.assert_allclose(actual, expected, atol=TOLERANCE)
    assert cascade.predict_proba(pages[:0]).shape == (0, 3)


def test_novelty_features_are_the_pooler_and_the_mean_of_gated_pages(gray_cascade):
    cascade, pages, _ = gray_cascade
    _, is_gated = cascade.run_student(pages)
    _, features = cascade.predict_with_features(pages)
    encoder = cascade.teacher.encoders[0]
    inputs = torch.tensor(resize_images(pages, encoder.image_size), device=get_default_device())
    embeddings = encoder(inputs)
    expected = torch.hstack([embeddings["siglip_pooler"], embeddings["siglip_mean"]])
    np.testing.assert_allclose(features[is_gated], expected.numpy(force=True)[is_gated], atol=0.02)
    assert np.isnan(features[~is_gated]).all()


def test_loaded_and_pickled_cascade_reproduces_probabilities(gray_cascade, tmp_path):
    cascade, pages, _ = gray_cascade
    loaded = pickle.loads(pickle.dumps(load_model(save_model(cascade, tmp_path))))
    expected = cascade.predict_proba(pages)
    np.testing.assert_allclose(loaded.predict_proba(pages), expected, atol=1e-5)
    rgb_pages = pages[..., None].repeat(3, -1)
    np.testing.assert_allclose(loaded.predict_proba(rgb_pages), expected, atol=1e-5)
    assert loaded.to_bytes() == cascade.to_bytes()


@pytest.mark.parametrize(("color", "version"), [(False, 1), (True, 2)])
def test_only_color_classifier_needs_format_version_2(tmp_path, color, version):
    classifier, pages, _ = build_model("classifier", tmp_path, color=color)
    path = save_model(classifier, tmp_path)
    assert load_tensors(path, MODEL_FORMAT)[1]["format_version"] == version
    assert load_model(path).color == color
    np.testing.assert_allclose(
        load_model(path).predict_proba(pages), classifier.predict_proba(pages), atol=1e-5
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("student.1.fc.bias", np.nan),
        ("student.1.bn1.running_var", -1),
        ("teacher.encoder.0.post_layernorm.bias", np.nan),
        ("teacher.probe.coefficients", np.inf),
        ("gate.mean", np.nan),
    ],
)
def test_file_with_nan_weights_or_outputs_is_rejected(gray_cascade, tmp_path, key, value):
    path = save_model(gray_cascade[0], tmp_path)
    weights, header = load_tensors(path, MODEL_FORMAT)
    weights[key] = np.full_like(weights[key], value)
    header.pop("checksum", None)
    path.write_bytes(dump_tensors(weights, MODEL_FORMAT, header))
    with pytest.raises(ticrl.InputError, match=r"model\.safetensors.*contains? NaN"):
        load_model(path)


@pytest.mark.parametrize(("key", "value"), [("1.weight", np.nan), ("2.running_var", -1)])
def test_classifier_with_nan_weights_or_outputs_is_not_saved(key, value):
    spec = load_model_spec("cnn-small", 32, 3)
    classifier = Classifier(create_model(spec), spec.architecture, CLASSES, 32, 224, 1.0)
    classifier.model.state_dict()[key].fill_(value)
    with pytest.raises(ticrl.InputError, match="NaN"):
        classifier.to_bytes()
    with pytest.raises(ticrl.InputError, match="NaN"):
        classifier.predict_proba(create_pages(color=False))


def fit_student_fraction(seed, page_count, student_signal, teacher_signal):
    """Return the student's share of the mixture, with 30% of wrong labels."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(8, size=page_count)
    logits = rng.normal(size=(page_count, 8, 2))
    logits[np.arange(page_count), labels] += student_signal, teacher_signal
    labels = (labels + (rng.random(page_count) < 0.3)) % 8
    weights = _fit_mixture_weights(logits * [5, 0.1], labels) * [5, 0.1]
    return weights[0] / weights.sum()


@pytest.mark.parametrize("seed", range(5))
def test_mixture_follows_prior_with_few_pages_and_likelihood_with_many(seed):
    assert 0.15 < fit_student_fraction(seed, 20, 2, 2) < 0.55
    assert fit_student_fraction(seed, 1000, 0, 3) < 0.15
    assert fit_student_fraction(seed, 1000, 3, 1) > 0.6


def test_cascade_cannot_be_exported_to_transformers(gray_cascade, tmp_path):
    save_model(gray_cascade[0], tmp_path)
    with pytest.raises(ticrl.InputError, match=r"is a cascade.*--to onnx"):
        ticrl.export(tmp_path, to="transformers")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "color"),
    [("cascade", False), ("cascade", True), ("probe", True), ("classifier", True)],
)
def test_onnx_export_reproduces_predictions(tmp_path, kind, color):
    model, pages, _ = build_model(kind, tmp_path, color=color)
    paths = [str(tmp_path / f"{index}.png") for index in range(len(pages))]
    for path, page in zip(paths, pages, strict=True):
        cv2.imwrite(path, page[..., ::-1] if color else page)
    predictor = Predictor(load_model(save_model(model, tmp_path)))
    predictions = predictor.predict_files(list(zip(paths, paths, strict=True))).predictions
    if kind == "probe":
        assert predictions["label"].tolist() == [CLASSES[label] for label in LABELS]

    onnx_file = f"{ticrl.export(tmp_path)}/model.onnx"
    onnx.checker.check_model(onnx_file, full_check=True)
    session = onnxruntime.InferenceSession(onnx_file)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    image_size = session.get_inputs()[0].shape[1]
    inputs = np.stack([ticrl.read_pages(path, image_size, color=color)[0] for path in paths])
    # In batches of one, the teacher's branch is either taken for every page or not at all.
    for batches in ([inputs], inputs[:, None]):
        outputs = np.vstack([session.run(None, {"pages": batch})[0] for batch in batches])
        assert [classes[index] for index in outputs.argmax(1)] == predictions["label"].tolist()
        np.testing.assert_allclose(outputs.max(1), predictions["confidence"], atol=TOLERANCE)
