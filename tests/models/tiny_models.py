"""Tiny untrained versions of the paper's architectures, and datasets that they can learn."""

import string

import cv2
import numpy as np
import timm
import torch
import transformers

from tests.samples import create_bar_images

TEXT_BY_CLASS = {"bill": "INVOICE total", "note": "MEMO friday"}
_ENCODER_CONFIG = {
    "hidden_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "patch_size": 8,
}
_IMAGE_SIZE = {"height": 32, "width": 32}
_CLASSIFIER_CONFIGS = {
    "ViT": _ENCODER_CONFIG | {"image_size": 32},
    "Dinov2WithRegisters": _ENCODER_CONFIG | {"image_size": 32, "patch_size": 16},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "Swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4},
}
_TIMM_MODELS = {
    "timm-ViT": ("vit_tiny_patch16_224", {"embed_dim": 24, "depth": 4}),
    "timm-Swin": ("swin_tiny_patch4_window7_224", {"embed_dim": 6, "depths": [1, 1, 1, 1]}),
    "timm-ResNet": ("test_resnet", {}),
}
ENCODER_FAMILIES = ("Siglip", "CLIP", "DiT", *_CLASSIFIER_CONFIGS, *_TIMM_MODELS)


def save_dit(directory):
    """DiT is a BEiT that is pretrained by masked image modeling, so it has no classifier head."""
    config = transformers.BeitConfig(**_ENCODER_CONFIG, image_size=32, use_mask_token=True)
    _save_model(directory, transformers.BeitForMaskedImageModeling, config)
    transformers.BeitImageProcessor(
        size=_IMAGE_SIZE,
        do_center_crop=False,
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.2, 0.3, 0.4],
    ).save_pretrained(directory)
    return directory


def save_siglip(directory, depth=1, family="Siglip"):
    """Save a model with an image tower and a text tower."""
    tower_config = _ENCODER_CONFIG | {"num_hidden_layers": depth, "image_size": 32}
    config = getattr(transformers, f"{family}Config")(
        vision_config=tower_config, text_config=_ENCODER_CONFIG | {"vocab_size": 8}
    )
    transformers.SiglipImageProcessor(size=_IMAGE_SIZE).save_pretrained(directory)
    return _save_model(directory, getattr(transformers, f"{family}Model"), config)


def save_encoder(directory, family):
    """Save a model of one of `ENCODER_FAMILIES`."""
    if family in _TIMM_MODELS:
        name, arguments = _TIMM_MODELS[family]
        model = timm.create_model(name, **arguments)
        timm.models._hub.save_for_hf(
            model, directory, model_args=arguments, safe_serialization=True
        )
        return directory
    if family in ("Siglip", "CLIP"):
        return save_siglip(directory, family=family)
    if family == "DiT":
        return save_dit(directory)
    config = getattr(transformers, f"{family}Config")(**_CLASSIFIER_CONFIGS[family])
    transformers.ViTImageProcessor(size=_IMAGE_SIZE).save_pretrained(directory)
    return _save_model(directory, getattr(transformers, f"{family}ForImageClassification"), config)


def save_layoutlmv3(directory):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *string.printable[:94]]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.LayoutLMv3Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(directory)
    transformers.LayoutLMv3ImageProcessor(size=_IMAGE_SIZE).save_pretrained(directory)
    config = transformers.LayoutLMv3Config(
        **_ENCODER_CONFIG,
        vocab_size=len(tokens),
        input_size=32,
        coordinate_size=8,
        shape_size=8,
        max_position_embeddings=34,
    )
    return _save_model(directory, transformers.LayoutLMv3Model, config)


def save_udop(directory):
    tokens = ["<pad>", "</s>", "<unk>", "▁", *string.printable[:94]]
    transformers.UdopTokenizer(vocab=[(token, -1.0) for token in tokens]).save_pretrained(directory)
    transformers.LayoutLMv3ImageProcessor(size=_IMAGE_SIZE).save_pretrained(directory)
    config = transformers.UdopConfig(
        vocab_size=len(tokens), d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2
    )
    config.image_size, config.patch_size, config.dropout_rate = 32, 16, 0.0
    return _save_model(directory, transformers.UdopForConditionalGeneration, config)


def _save_model(directory, model_class, config):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = model_class(config)
    if isinstance(config, transformers.UdopConfig):
        # Their initial scale would dominate the token embeddings that they are added to.
        for embedding in (model.patch_embed, model.encoder.cell_2d_embedding):
            for parameter in embedding.parameters():
                parameter.detach().zero_()
    model.save_pretrained(directory)
    return directory


def write_bar_dataset(directory):
    """Write class directories that a one-layer transformer learns in seconds."""
    for index, (image, label) in enumerate(zip(*create_bar_images(90), strict=True)):
        (directory / f"row-{label}").mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(directory / f"row-{label}" / f"{index}.png"), image)
    return directory


def write_text_dataset(directory, pages_per_class=24):
    """Write class directories that differ only in text, which is illegible at 32 px."""
    rng = np.random.default_rng(0)
    for label, text in TEXT_BY_CLASS.items():
        (directory / label).mkdir(parents=True)
        for index in range(pages_per_class):
            image = np.full((400, 300), 255, np.uint8)
            origin = tuple(rng.integers((5, 30), (100, 390)).tolist())
            cv2.putText(image, text, origin, cv2.FONT_HERSHEY_DUPLEX, 0.8, 0, 1, cv2.LINE_AA)
            cv2.imwrite(str(directory / label / f"{index}.png"), image)
    return directory
