"""TiCRL's own small networks: two CNNs, and an MLP on embeddings."""

from torch import nn

from ticrl.models.inputs import InvertNormalize
from ticrl.models.spec import Architecture

# (channels, kernel size, stride). Early strides cut FLOPs and cost little accuracy on documents.
_LAYERS = {
    "cnn": [(32, 7, 4), (64, 3, 2), (64, 3, 1), (128, 3, 2), (128, 3, 1), (256, 3, 2), (320, 3, 1)],
    "cnn-small": [(16, 5, 2), (32, 3, 2), (48, 3, 2), (64, 3, 2), (64, 3, 1)],
}
CNN_NAMES = tuple(_LAYERS)
# A page's layout predicts its class, so the final pooling keeps a spatial grid.
_GRID_SIZE = 3


def build_model(architecture: Architecture) -> nn.Module:
    """Build a randomly initialized CNN. The layer indices are state dict keys in model files."""
    layers: list[nn.Module] = [InvertNormalize()]
    in_channels = 1
    for out_channels, kernel_size, stride in _LAYERS[architecture["name"]]:
        layers += (
            nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
        )
        in_channels = out_channels
    head = nn.Linear(in_channels * _GRID_SIZE**2, architecture["classes"])
    pool = nn.AdaptiveAvgPool2d(_GRID_SIZE)
    return nn.Sequential(*layers, pool, nn.Flatten(), nn.Dropout(0.2), head)


def build_mlp_head(input_dim: int, num_classes: int) -> nn.Module:
    """Build the agent's proxy model on embeddings. Like a CNN, it can memorize noisy labels."""
    return nn.Sequential(nn.Linear(input_dim, 64), nn.ReLU(), nn.Linear(64, num_classes))
