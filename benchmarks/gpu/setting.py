"""The settings that differ between a run on a GPU and a rehearsal, which is a dry run on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers import CLASSICAL

PRESETS = {"MAT-light": {}, "MAT": CLASSICAL}
TINY = {
    "num_feat": 8,
    "num_block": 1,
    "depth": 1,
    "num_head": 1,
    "kernel_sizes": [3],
    "dilations": [[1], [2]],
    "dw_sizes": [1, 3],
}


@dataclass(frozen=True)
class Setting:
    rehearsal: bool
    weights: Path | None = None
    set5: Path | None = None

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.rehearsal else torch.device("cuda", 0)

    @property
    def whole_network_backend(self) -> str:
        """Return the back end for a complete network. Triton's interpreter takes minutes on even the smallest image."""
        return "torch" if self.rehearsal else "triton"

    def config(self, preset: str) -> dict[str, Any]:
        return TINY if self.rehearsal else PRESETS[preset]

    def shape(self, batch: int, height: int, width: int) -> tuple[int, int, int]:
        return (1, 9, 10) if self.rehearsal else (batch, height, width)

    def autocast(self) -> torch.autocast:
        # Weights cast once and cached would be missing from a CUDA graph.
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def compile(self, function: Callable[..., Any], fullgraph: bool = False) -> Callable[..., Any]:
        backend = "eager" if self.rehearsal else "inductor"
        return torch.compile(function, backend=backend, fullgraph=fullgraph, dynamic=False)

    def graphed(self, function: Callable[[], Any]) -> Callable[[], Any]:
        return function if self.rehearsal else capture(function)

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def peak_mib(self, function: Callable[[], Any]) -> float | None:
        return None if self.rehearsal else peak_mib(function)


def capture(function: Callable[[], Any]) -> Callable[[], Any]:
    """Capture `function` as a CUDA graph, and return a function that replays it and always returns the same tensor."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()  # what libraries set up for a new stream must not be captured
    with torch.cuda.graph(graph, stream=stream):
        result = function()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def peak_mib(function: Callable[[], Any]) -> float:
    """Return the peak GPU memory in tensors during a call, in MiB, including the weights and the input."""
    torch.cuda.reset_peak_memory_stats()
    function()
    return round(torch.cuda.max_memory_allocated() / 2**20, 1)
