"""Export a classifier in the format of transformers' `save_pretrained`."""

import copy
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ticrl.console import log_message
from ticrl.errors import InputError
from ticrl.inference.cascade import Cascade
from ticrl.inference.onnx_export import create_dummy_inputs
from ticrl.models.head import get_classifier_head
from ticrl.models.tokenizer import write_tokenizer
from ticrl.training.classifier import Classifier


def export_transformers(classifier: Classifier | Cascade, directory: Path) -> None:
    """Write the model and its processor to `directory`, in the format of `save_pretrained`."""
    if isinstance(classifier, Cascade):
        raise InputError(
            "--to transformers requires a transformers model, but this is a "
            f"{'cascade' if classifier.student else 'probe'}, for which transformers has no "
            "class. Use --to onnx, or train with --model and the name of a transformers model."
        )
    architecture = classifier.architecture
    if architecture["library"] != "transformers":
        raise InputError(
            "--to transformers requires a transformers model, but this is a "
            f"{architecture['library']} model. Use --to onnx."
        )
    import transformers

    from ticrl.models.hf_models import silence_transformers

    network: Any = _fold_temperature(classifier).network
    network.config.id2label = dict(enumerate(classifier.classes))
    network.config.label2id = {name: index for index, name in enumerate(classifier.classes)}
    with silence_transformers():
        network.save_pretrained(directory)
    # These two processors resize to a square, as in training. The model's own may crop instead.
    create_processor: Any = transformers.ViTImageProcessor
    if language := classifier.ocr_language:
        write_tokenizer(architecture, directory)
        if is_udop := architecture["config"]["model_type"] == "udop":
            _configure_udop_boxes(directory)
        # The processor's own OCR returns boxes in [0, 1000], which UDOP would clip.
        create_processor = partial(
            transformers.LayoutLMv3ImageProcessor, ocr_lang=language, apply_ocr=not is_udop
        )
    create_processor(
        size=dict.fromkeys(("height", "width"), classifier.image_size),
        image_mean=architecture["input"]["mean"],
        image_std=architecture["input"]["std"],
        do_convert_rgb=True,
    ).save_pretrained(directory)
    if options := architecture["options"]:
        log_message(
            f"The model was trained at image_size={classifier.image_size}, which is not its native "
            f"size. Call it with **{options}."
        )


@torch.no_grad()
def _fold_temperature(classifier: Classifier) -> nn.Module:
    """Return a copy of the model with its head scaled by the inverse temperature.

    If that does not scale the logits, or the head has tied weights, return the unscaled model.
    """
    model = classifier.model.eval()
    inputs = create_dummy_inputs(classifier, classifier.image_size).values()
    if getattr(model.network.config, "is_encoder_decoder", False):  # type: ignore[union-attr]
        return model
    scaled_model = copy.deepcopy(model)
    for parameter in get_classifier_head(scaled_model).parameters():
        parameter.mul_(classifier.inverse_temperature)
    expected = model(*inputs) * classifier.inverse_temperature
    return scaled_model if torch.allclose(scaled_model(*inputs), expected, atol=1e-3) else model


def _configure_udop_boxes(directory: Path) -> None:
    """Put the special tokens' boxes in [0, 1], the range to which UDOP clips all boxes."""
    config_file = directory / "tokenizer_config.json"
    config = json.loads(config_file.read_bytes()) | {"sep_token_box": [1.0] * 4}
    config_file.write_text(json.dumps(config, indent=2), "utf-8")
    log_message(
        "UDOP expects box coordinates between 0 and 1. Pass words and such boxes to the "
        "processor, and do not rescale the `bbox` that it returns."
    )
