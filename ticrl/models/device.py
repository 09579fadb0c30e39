"""Device selection, mixed precision, and the CPU memory allocator."""

import ctypes
import os
import platform
from functools import cache
from typing import TYPE_CHECKING

# Functions import torch on demand, because every CLI command calls `configure_malloc`.
if TYPE_CHECKING:
    import torch

# Parameter numbers from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MMAP_THRESHOLD_BYTES, _TRIM_THRESHOLD_BYTES = 1 << 25, 1 << 29


def get_default_device() -> "torch.device":
    """Return the CUDA device if one is available, otherwise the CPU."""
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def create_autocast(device: "torch.device", *, enabled: bool = True) -> "torch.autocast":
    """Return a mixed precision context for `device`. `TICRL_FLOAT32=1` disables it.

    bfloat16 is used only with hardware support, because its emulation is slower than float32.
    """
    import torch

    enabled = enabled and os.environ.get("TICRL_FLOAT32") != "1"
    if device.type == "cuda" and not _supports_bfloat16(device):
        # Older GPUs have float16, which is accurate for inference but underflows in gradients.
        return torch.autocast("cuda", torch.float16, enabled and not torch.is_grad_enabled())
    return torch.autocast(device.type, torch.bfloat16, enabled and _supports_bfloat16(device))


def is_cpu_float32(tensor: "torch.Tensor") -> bool:
    """Return whether `tensor` is on the CPU with autocast disabled, where FLOPs limit the speed."""
    import torch

    return tensor.is_cpu and not torch.is_autocast_enabled("cpu")


@cache
def configure_malloc() -> None:
    """Make glibc reuse freed activation buffers instead of returning them to the kernel.

    By default glibc unmaps large blocks, and the resulting page faults take up to 30% of a training
    step. The setting is process-wide, so only processes that TiCRL owns call this function: the CLI
    and Ray workers.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


def _supports_bfloat16(device: "torch.device") -> bool:
    import torch

    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())
