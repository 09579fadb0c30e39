"""CUDA graph capture. Without it, kernel launch overhead dominates the step of a small model."""

from collections.abc import Callable

import torch
from torch import Tensor


class CudaGraphStep:
    """Runs `step` eagerly on the first call, captures it on the second, and then replays it.

    `step` must launch the same kernels on every call, must not synchronize with the host, and must
    get arguments of constant shapes. Each call overwrites the previous result.
    """

    def __init__(self, step: Callable[..., Tensor]) -> None:
        self._step = step
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._static_inputs: list[Tensor] = []
        self._static_output: Tensor | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not self._static_inputs:
            self._static_inputs = [tensor.clone() for tensor in inputs]
            return self._warm_up()
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        if self._static_output is None:
            # Other threads of the user's program may use the GPU during the capture.
            mode = "thread_local"
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode=mode):
                self._static_output = self._step(*self._static_inputs)
        self._graph.replay()
        return self._static_output

    def _warm_up(self) -> Tensor:
        """Run `step` eagerly, so that lazy initialization (optimizer state) is not captured."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._step(*self._static_inputs)
        self._stream.synchronize()
        return output
