import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import transformers

from tests.models import tiny_models
from ticrl.models.encoders import (
    EncoderConfig,
    EncoderOutput,
    create_encoder,
    get_default_encoder_config,
)
from ticrl.models.hub import DEFAULT_MODEL, resolve_model_directory

IMAGES = np.random.default_rng(0).integers(256, size=(9, 224, 224), dtype=np.uint8)
TOLERANCE = 0.05 if torch.cuda.is_available() else 1e-3


@pytest.mark.slow
def test_named_outputs_equal_timm_features():
    images = IMAGES[:3]
    directory = resolve_model_directory(DEFAULT_MODEL)
    model = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    inputs = (torch.from_numpy(images)[:, None] / 255 - mean) / std
    with torch.no_grad():
        stage3 = model.forward_intermediates(inputs, intermediates_only=True)[-2]
        expected = {
            "pooled": model(inputs),
            "grid": torch.nn.functional.adaptive_avg_pool2d(stage3, 2).flatten(1),
        }
    outputs = EncoderOutput("pooled"), EncoderOutput("grid", stage=-2, grid_shape=(2, 2))

    actual = create_encoder(EncoderConfig(DEFAULT_MODEL, outputs)).encode(images)

    assert actual.keys() == expected.keys()
    for name, embeddings in expected.items():
        np.testing.assert_allclose(actual[name], embeddings, atol=TOLERANCE)


@pytest.mark.slow
def test_embedding_is_independent_of_batch_and_thread_count(monkeypatch):
    monkeypatch.setenv("TICRL_FLOAT32", "1")
    config = get_default_encoder_config(DEFAULT_MODEL, prefix="page")
    encoder, thread_count = create_encoder(config), torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        batched = encoder.encode(IMAGES)["page"]
        torch.set_num_threads(1)
        individual = [encoder.encode(image[None])["page"][0] for image in IMAGES]
    finally:
        torch.set_num_threads(thread_count)
    np.testing.assert_array_equal(batched, individual)


def test_cache_key_depends_on_weights_image_size_precision_and_outputs(tmp_path):
    for name, weights in (("original", b"a"), ("retrained", b"b")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
        (tmp_path / name / "model.safetensors").write_bytes(weights)
    config = EncoderConfig(str(tmp_path / "original"), (EncoderOutput("pooled"),))
    variants = [
        config,
        replace(config, model=str(tmp_path / "retrained")),
        replace(config, image_size=128),
        replace(config, precision="mixed"),
        replace(config, outputs=(EncoderOutput("renamed"),)),
        replace(config, outputs=(EncoderOutput("pooled", pooling="std"),)),
        replace(config, outputs=(EncoderOutput("pooled", stage=-2),)),
        replace(config, outputs=(EncoderOutput("pooled", grid_shape=(2, 2)),)),
    ]
    assert len({variant.compute_cache_key() for variant in variants}) == len(variants)

    copy = shutil.copytree(config.model, tmp_path / "copy")
    assert replace(config, model=str(copy)).compute_cache_key() == config.compute_cache_key()


def test_siglip_outputs_equal_pooled_hidden_states_of_the_image_tower(tmp_path):
    config = get_default_encoder_config(str(tiny_models.save_siglip(tmp_path, 12)), prefix="page")
    images = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    model = transformers.SiglipVisionModel.from_pretrained(tmp_path)
    with torch.no_grad():
        pixel_values = torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1
        outputs = model(pixel_values, output_hidden_states=True)
    tokens = [torch.layer_norm(state, state.shape[-1:]) for state in outputs.hidden_states]
    expected = {
        "page_pooler": outputs.pooler_output,
        "page_mean": tokens[11].mean(1),
        "page_grid": tokens[9].unflatten(1, (2, -1)).mean(2).flatten(1),
        "page_std": tokens[9].std(1),
    }

    encoder = create_encoder(replace(config, precision="float32"))
    actual = encoder.encode(images)

    assert list(actual) == list(expected)
    for name, embeddings in expected.items():
        np.testing.assert_allclose(actual[name], embeddings, atol=TOLERANCE)
    assert encoder.network.to_spec().weights.keys() == model.state_dict().keys()


@pytest.mark.parametrize("family", tiny_models.ENCODER_FAMILIES)
def test_encoder_is_deterministic_and_picklable_and_takes_gray_or_rgb(tmp_path, family):
    directory = tiny_models.save_encoder(tmp_path / "model", family)
    config = replace(get_default_encoder_config(str(directory), prefix="page"), precision="float32")
    encoder, reloaded_encoder = create_encoder(config), create_encoder(config)
    expected = encoder.encode(IMAGES[:3])
    shutil.rmtree(directory)

    assert len(expected) == (1 if family.endswith(("Swin", "ResNet")) else 4)
    rgb_images = IMAGES[:3, ..., None].repeat(3, -1)
    for other in (reloaded_encoder, pickle.loads(pickle.dumps(encoder))):
        for name, embeddings in other.encode(rgb_images).items():
            np.testing.assert_allclose(embeddings, expected[name], atol=TOLERANCE)
            assert np.abs(embeddings[0] - embeddings[1]).max() > 0


def test_class_and_register_tokens_are_dropped(tmp_path):
    directory = tiny_models.save_encoder(tmp_path, "Dinov2WithRegisters")
    encoder = create_encoder(EncoderConfig(str(directory), (EncoderOutput("page", 0),), 32))
    images = IMAGES[:2, :32, :32]
    model = transformers.AutoModel.from_pretrained(directory)
    with torch.no_grad():
        pixel_values = torch.tensor(images)[:, None].expand(-1, 3, -1, -1) / 127.5 - 1
        patches = model(pixel_values, output_hidden_states=True).hidden_states[1][:, 5:]
    expected = torch.layer_norm(patches, patches.shape[-1:]).mean(1)
    np.testing.assert_allclose(encoder.encode(images)["page"], expected, atol=TOLERANCE)


def test_autocast_casts_each_weight_once_for_all_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("ticrl.models.device._supports_bfloat16", lambda _: True)
    monkeypatch.delenv("TICRL_FLOAT32", raising=False)
    config = get_default_encoder_config(str(tiny_models.save_siglip(tmp_path)), prefix="page")
    encoder = create_encoder(config)
    weight_shape = list(encoder.network.backbone.network.embeddings.patch_embedding.weight.shape)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        encoder.encode(np.zeros((80, 32, 32), np.uint8))
    casts = [event for event in profile.events() if event.name == "aten::_to_copy"]
    # The other copy, if any, is the conversion to the channels-last format.
    assert 1 <= sum(event.input_shapes[0] == weight_shape for event in casts) <= 2


@pytest.mark.parametrize(
    ("model_config", "image_size", "stages"),
    [
        ({"model_type": "siglip", "vision_config": {}}, 224, [-1, -2, -4, -4]),
        ({"model_type": "vit", "num_hidden_layers": 24, "image_size": 384}, 384, [-1, -3, -7, -7]),
        ({"architecture": "vit_large_patch16_224"}, 224, [-1, -3, -7, -7]),
        ({"architecture": "mobilevit_s"}, 128, [-2]),
        ({"model_type": "resnet", "depths": [2, 2]}, 128, [-2]),
    ],
)
def test_default_outputs_follow_model_type_and_depth(tmp_path, model_config, image_size, stages):
    (tmp_path / "config.json").write_text(json.dumps(model_config))
    config = get_default_encoder_config(str(tmp_path), prefix="page")
    assert (config.image_size, [output.stage for output in config.outputs]) == (image_size, stages)


@pytest.mark.slow
def test_default_config_has_processor_size_and_imports_no_torch():
    code = (
        "import sys; from ticrl.models.encoders import get_default_encoder_config as get_config; "
        "config = get_config('facebook/dinov2-small', prefix='page'); config.compute_cache_key(); "
        "print(config.image_size, {'torch', 'transformers'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "224 set()\n"
