import numpy as np
import pytest
from torch import nn

from ticrl.training.evaluation import compute_batch_size


@pytest.mark.parametrize(
    ("parameter_count", "channels", "token_count", "expected"),
    [
        (11_000_000, (), 0, 167),
        (11_000_000, (3,), 0, 167),
        (11_000_000, (), 512, 46),
        (742_000_000, (), 512, 8),
    ],
    ids=["resnet18", "rgb", "tokens", "udop-large"],
)
def test_batch_size_accounts_for_tokens_and_model_size(
    parameter_count, channels, token_count, expected
):
    model = nn.Linear(parameter_count, 1, bias=False, device="meta")
    tokens = np.zeros((1, token_count, 6)) if token_count else None
    assert compute_batch_size(model, np.zeros((1, 224, 224, *channels)), tokens, "cuda") == expected
