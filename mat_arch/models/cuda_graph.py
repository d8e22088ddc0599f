"""Replay a function as a CUDA graph. A GPU runs the launches of a training step faster than Python issues them."""

from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UP_CALLS = 3  # These compile the kernels and let cuDNN choose its algorithms, which a recording must not do.


class GraphedFunction[Result]:
    """Records the GPU work of `function` after a few ordinary calls, and from then on replays it without calling it.

    Every replay overwrites the same result tensors and gradients. Inputs of new shapes start the process again.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function, self._stream = function, torch.cuda.Stream()
        self._inputs: list[Tensor] = []
        self._calls = 0

    def __call__(self, *inputs: Tensor) -> Result:
        if [each.shape for each in inputs] != [each.shape for each in self._inputs]:
            self._inputs, self._calls = [torch.empty_like(each) for each in inputs], 0
        for recorded, new in zip(self._inputs, inputs, strict=True):
            recorded.copy_(new)
        self._calls += 1
        if self._calls <= _WARM_UP_CALLS:
            return self._warm_up()
        if self._calls == _WARM_UP_CALLS + 1:
            self._graph = torch.cuda.CUDAGraph()
            # The loader's thread goes on pinning memory, which the default mode would treat as an error.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._result = self._function(*self._inputs)
        self._graph.replay()
        return self._result

    def _warm_up(self) -> Result:
        """Call the function on the stream that will record it, because libraries set up each stream separately."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            result = self._function(*self._inputs)
        torch.cuda.synchronize()
        return result
