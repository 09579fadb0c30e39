import json
import pickle
import shutil

import pytest

from ticrl import InputError
from ticrl.training.config import TrainingConfig


@pytest.fixture
def vit_directory(tmp_path):
    directory = tmp_path / "vit"
    directory.mkdir()
    pretrained_config = {"fixed_input_size": True, "input_size": [3, 224, 224]}
    config = {"architecture": "vit_tiny_patch16_224", "pretrained_cfg": pretrained_config}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def test_only_resolve_reads_model_files(tmp_path):
    config = TrainingConfig(model=str(tmp_path / "missing"))
    with pytest.raises(InputError, match="missing"):
        config.resolve()


def test_resolve_applies_model_defaults_to_unset_fields(vit_directory):
    # The explicit learning rate equals the field default, and must still take precedence.
    config = TrainingConfig(model=str(vit_directory), learning_rate=1e-3).resolve()
    assert (config.image_size, config.head_factor, config.max_gradient_norm) == (224, 20, 1)
    assert config.learning_rate == 1e-3


def test_resolved_config_needs_no_model_files(vit_directory, monkeypatch):
    config = TrainingConfig(model=str(vit_directory)).resolve()
    shutil.rmtree(vit_directory)
    monkeypatch.setattr("ticrl.training.config.read_model_config", None)
    assert config.learning_rate == 5e-5
    assert pickle.loads(pickle.dumps(config)).resolve() == config
    assert TrainingConfig.model_validate(config.model_dump()).resolve() == config


def test_builtin_model_defaults_apply_without_resolve():
    config = TrainingConfig(model="cnn-small", epochs=2)
    assert (config.epochs, config.image_size, config.optimizer) == (2, 112, "muon")
    assert config.resolve().model_dump() == config.model_dump()
