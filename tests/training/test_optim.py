import pytest
import torch

from ticrl.training.optim import orthogonalize_matrix


def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values():
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.rand(size, 8)).Q for size in (8, 72))
    matrix = left * torch.logspace(0, -1.5, 8) @ right.T
    spectrum = left.T @ orthogonalize_matrix(matrix).float() @ right
    assert (spectrum.diagonal() - 0.95).abs().max() < 0.3
    assert (spectrum - spectrum.diagonal().diag()).abs().max() < 0.1


@pytest.mark.parametrize("min_exponent", [0, -2, -6, -30])
def test_composed_newton_schulz_steps_match_the_iteration(min_exponent, monkeypatch):
    monkeypatch.setenv("TICRL_FLOAT32", "1")
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(size, 128)).Q for size in (128, 1152))
    wide_matrix = left * torch.logspace(0, min_exponent, 128) @ right.T
    # A tall matrix is iterated step by step.
    expected = orthogonalize_matrix(wide_matrix.T).T
    assert (orthogonalize_matrix(wide_matrix) - expected).norm() < 0.02 * expected.norm()
