"""TiCRL's model architectures and hyperparameters, for the baselines and the peers."""

import timm
from torch import nn

from ticrl.models import cnn
from ticrl.models.hub import DEFAULT_MODEL as RESNET
from ticrl.models.inputs import RgbNormalize

BATCH_SIZE, MAX_SHIFT_FRACTION = 32, 0.04
IMAGE_SIZES = {"cnn-small": 112, "cnn": 224, RESNET: 160}
LEARNING_RATES = {"cnn-small": 5e-3, "cnn": 2e-3, RESNET: 1e-3}


def create_model(name: str, num_classes: int) -> nn.Module:
    """Return a model of uint8 images. With `num_classes=0`, a timm model returns embeddings."""
    if name in cnn.CNN_NAMES:
        return cnn.build_model({"name": name, "classes": num_classes})
    # `ticrl.models.timm_models` imports OpenCV, which aucurriculum's environment may lack.
    model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=num_classes)
    return nn.Sequential(RgbNormalize(model.pretrained_cfg), model)
