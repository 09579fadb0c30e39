import pytest
import torch
import transformers
from transformers import AutoModelForImageClassification, ViTForImageClassification

from tests.integrations.toy_transformers import create_model
from ticrl.integrations.transformers_weights import load_converted_weights

SIZES = {"image_size": 8, "patch_size": 4, "hidden_size": 8, "num_attention_heads": 1}
pytestmark = pytest.mark.slow


class TiedViT(ViTForImageClassification):
    """A subclass with a constructor argument and a tied weight."""

    def __init__(self, config, scale):
        super().__init__(config)
        self.register_buffer("scale", torch.tensor(scale))
        self.tied = torch.nn.Linear(config.hidden_size, config.num_labels)
        self.tied.weight = self.classifier.weight
        self._tied_weights_keys = {"tied.weight": "classifier.weight"}


def create_architecture(name):
    if name == "subclass":
        return TiedViT(create_model().config, 1.0)
    config = transformers.AutoConfig.for_model(
        name, num_hidden_layers=2, intermediate_size=8, use_swiglu_ffn=True, **SIZES
    )
    return AutoModelForImageClassification.from_config(config)


@pytest.mark.parametrize("name", ["vit", "beit", "dinov2", "subclass"])
@pytest.mark.parametrize("max_shard_size", ["1GB", "2KB"])
def test_weights_are_loaded_into_the_existing_parameters(tmp_path, name, max_shard_size):
    saved, model = create_architecture(name), create_architecture(name)
    for tensor in saved.state_dict().values():
        tensor.normal_()
    saved.save_pretrained(tmp_path, max_shard_size=max_shard_size)
    parameters = list(model.parameters())
    parameters[0].requires_grad = False
    load_converted_weights(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert not parameters[0].requires_grad
