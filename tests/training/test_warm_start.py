"""A warm start keeps every weight, and matches the head's rows by class name."""

import numpy as np
import pytest
import timm
import torch

from tests.models.tiny_models import save_dit, save_encoder, save_udop
from ticrl import InputError
from ticrl.models.factory import create_model, load_model_spec
from ticrl.models.tokenizer import TOKEN_COLUMN_COUNT
from ticrl.training.classifier import Classifier
from ticrl.training.config import TrainingConfig
from ticrl.training.evaluation import compute_logits
from ticrl.training.warm_start import create_warm_start_spec

pytestmark = pytest.mark.slow

CLASSES = ["b", "d", "f"]


def save_distilled_vit(directory):
    """The model has two heads, whose logits it averages."""
    arguments = {"embed_dim": 24, "depth": 1}
    model = timm.create_model("deit_tiny_distilled_patch16_224", **arguments)
    timm.models._hub.save_for_hf(model, directory, model_args=arguments, safe_serialization=True)
    return directory


def create_classifier(name):
    spec = load_model_spec(str(name), 32, len(CLASSES))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return Classifier(create_model(spec), spec.architecture, CLASSES, 32, 224, 1.0)


@pytest.mark.parametrize(
    "save_model", [lambda _: "cnn-small", save_distilled_vit, save_dit, save_udop]
)
def test_logits_follow_their_class_names(save_model, tmp_path):
    classifier = create_classifier(save_model(tmp_path))
    images = np.random.default_rng(0).integers(0, 256, (4, 32, 32), np.uint8)
    tokens = np.ones((4, 4, TOKEN_COLUMN_COUNT), np.int32) if classifier.ocr_language else None
    logits = compute_logits(classifier.model, images, tokens, exact=True)
    columns = dict(zip(CLASSES, logits.T, strict=True))

    for classes in (CLASSES, ["a", "b", "c", "d", "f"], ["d", "e", "f"], ["b", "f"]):
        spec = create_warm_start_spec(classifier, classes, TrainingConfig(image_size=32))

        actual = compute_logits(create_model(spec, strict=True), images, tokens, exact=True)
        expected = np.stack([columns.get(name, logits.mean(axis=1)) for name in classes], axis=1)
        np.testing.assert_allclose(actual, expected, atol=1e-3 * logits.std(axis=1).mean())


def test_unsupported_image_size_is_rejected(tmp_path):
    classifier = create_classifier(save_encoder(tmp_path, "timm-ViT"))

    with pytest.raises(InputError, match=r"image_size=48.*image_size=32"):
        create_warm_start_spec(classifier, CLASSES, TrainingConfig(image_size=48))
