import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers

from tests.models import tiny_models
from tests.samples import create_bar_task, create_random_ranking
from ticrl import InputError
from ticrl.models.encoders import create_encoder, get_default_encoder_config
from ticrl.models.factory import create_model, load_model_spec
from ticrl.models.hub import DEFAULT_MODEL, resolve_model_directory
from ticrl.models.spec import ModelSpec
from ticrl.training.config import TrainingConfig
from ticrl.training.trainer import Trainer

GRAY_IMAGES = np.random.default_rng(0).integers(0, 256, (2, 224, 224), np.uint8)
RGB_IMAGES = list(GRAY_IMAGES[..., None].repeat(3, -1))
DINOV2 = "facebook/dinov2-small"


@pytest.mark.slow
def test_hub_model_keeps_weights_and_preprocessing_and_gets_transformer_defaults():
    config = TrainingConfig(model=DINOV2).resolve()
    assert (config.image_size, config.learning_rate, config.head_factor) == (224, 5e-5, 20)

    model = create_model(load_model_spec(DINOV2, config.image_size, 3)).eval()
    directory, images = resolve_model_directory(DINOV2), torch.tensor(GRAY_IMAGES)
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    inputs = processor(RGB_IMAGES, do_resize=False, do_center_crop=False, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(directory)(**inputs).pooler_output
        actual = model.network.base_model(model.normalize_images(images)).pooler_output
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert model(images).shape == (2, 3)


@pytest.mark.slow
def test_head_is_replaced_even_if_class_count_matches(tmp_path):
    config = transformers.ViTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=32, num_labels=3
    )
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    for name, num_classes, head in ((str(tmp_path), 3, "classifier"), (DEFAULT_MODEL, 1000, "fc")):
        spec = load_model_spec(name, 48, num_classes)
        keys = dict(create_model(spec).named_parameters()).keys() - spec.weights.keys()
        assert sorted(key.split(".", 1)[1] for key in keys) == [f"{head}.bias", f"{head}.weight"]


@pytest.mark.parametrize("num_classes", [2, 3])
@pytest.mark.parametrize("family", ["DeiT", "CLIP", "Siglip"])
def test_head_is_replaced_in_other_module_layouts(tmp_path, family, num_classes):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    kwargs = sizes if family == "DeiT" else {"vision_config": sizes}
    config = getattr(transformers, f"{family}Config")(**kwargs, num_labels=3)
    getattr(transformers, f"{family}ForImageClassification")(config).save_pretrained(tmp_path)
    spec = load_model_spec(str(tmp_path), 224, num_classes)
    assert not [key for key in spec.weights if "classifier" in key]
    assert create_model(spec)(torch.tensor(GRAY_IMAGES)).shape == (2, num_classes)


@pytest.mark.parametrize("weight_file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("model", [DEFAULT_MODEL, DINOV2])
def test_git_lfs_pointer_file_is_reported(tmp_path, model, weight_file):
    shutil.copy(resolve_model_directory(model) / "config.json", tmp_path)
    (tmp_path / weight_file).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="git-lfs"):
        load_model_spec(str(tmp_path), 224, 3)


@pytest.mark.slow
def test_resnet34_trains_from_local_directory(tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("resnet34"), tmp_path, safe_serialization=True)
    config = TrainingConfig(model=str(tmp_path), image_size=32, epochs=2, rounds=2).resolve()
    task = create_bar_task()
    trainer, ranking = Trainer(task, config, 0), create_random_ranking(task.train.labels)
    first, last = (trainer.train_round(ranking.select_by_threshold(1)) for _ in range(2))
    assert config.learning_rate == 1e-3
    assert last.train_loss < first.train_loss


def test_missing_weight_files_give_random_initialization_and_a_message(tmp_path, capsys):
    (tiny_models.save_dit(tmp_path) / "model.safetensors").unlink()
    assert load_model_spec(str(tmp_path), 32, 3).weights == {}
    assert "has no weight files" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "gpt2"}, "cannot be a classifier"),
        ({"model_type": "unknown-type"}, "cannot be a classifier"),
        ({"intermediate_size": 32}, "does not match"),
    ],
)
def test_unusable_model_is_rejected_with_its_cause(tmp_path, overrides, message):
    config_file = tiny_models.save_dit(tmp_path) / "config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | overrides))
    with pytest.raises(InputError, match=message):
        load_model_spec(str(tmp_path), 32, 3)


def load_as_classifier(directory):
    return load_model_spec(str(directory), 32, 3)


def load_as_encoder(directory):
    return create_encoder(get_default_encoder_config(str(directory), prefix="page"))


def rewrite_weights(directory, transform):
    weight_file = directory / "model.safetensors"
    weights = transform(safetensors.torch.load(weight_file.read_bytes()))
    safetensors.torch.save_file(weights, weight_file)


@pytest.mark.parametrize("load_model", [load_as_classifier, load_as_encoder])
@pytest.mark.parametrize("family", ["ViT", "Siglip", "timm-ResNet", "timm-ViT"])
def test_checkpoint_with_few_matching_tensors_is_rejected(tmp_path, family, load_model):
    def rename_most_keys(weights):
        keys = sorted(weights)
        return {f"x{i}" if i % 8 else key: weights[key] for i, key in enumerate(keys)}

    rewrite_weights(tiny_models.save_encoder(tmp_path, family), rename_most_keys)
    with pytest.raises(InputError, match=r"lack \d+ of the model's \d+ tensors"):
        load_model(tmp_path)


def test_one_missing_tensor_is_logged_for_a_classifier_and_rejected_for_an_encoder(
    tmp_path, capsys
):
    directory = tiny_models.save_encoder(tmp_path, "timm-ResNet")
    rewrite_weights(directory, lambda weights: {"other": weights.pop("bn1.bias")} | weights)
    load_as_classifier(directory)
    assert "bn1.bias" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"bn1\.bias"):
        load_as_encoder(directory)


@pytest.mark.parametrize("load_model", [load_as_classifier, load_as_encoder])
@pytest.mark.parametrize("family", ["ViT", "timm-ResNet"])
@pytest.mark.parametrize(
    "file_name", ["best.pt", "model-00001-of-00002.safetensors", "checkpoint-5/model.safetensors"]
)
def test_weights_under_another_name_are_rejected(tmp_path, family, load_model, file_name):
    tiny_models.save_encoder(tmp_path, family)
    (tmp_path / file_name).parent.mkdir(exist_ok=True)
    (tmp_path / "model.safetensors").rename(tmp_path / file_name)
    with pytest.raises(InputError, match=f"has {file_name}, but"):
        load_model(tmp_path)


def test_ocr_model_requires_tokenizer_files(tmp_path):
    for file in tiny_models.save_layoutlmv3(tmp_path).glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="no tokenizer"):
        load_model_spec(str(tmp_path), 32, 3)


def test_transformers_state_dict_has_the_persisted_keys(tmp_path):
    model = create_model(load_model_spec(str(tiny_models.save_dit(tmp_path)), 32, 3))
    keys = {key for key in model.state_dict() if not key.startswith("network.")}
    assert keys == {"colour.mean", "colour.std"}


def test_strict_loading_names_a_missing_weight():
    spec = load_model_spec("cnn-small", 32, 3)
    weights = {key: tensor.numpy() for key, tensor in create_model(spec).state_dict().items()}
    del weights["4.weight"]
    with pytest.raises(InputError, match=r"4\.weight"):
        create_model(ModelSpec(spec.architecture, weights), strict=True)
