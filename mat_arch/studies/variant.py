"""MAT with some of its layers replaced. The remaining layers still use the fused kernels."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from mat_arch.archs.mat_arch import MAT, as_lists, require
from mat_arch.studies.layers import VARIANTS

PUBLISHED = {"attention": "MA", "ffn": "MSConvStar", "lab": "LAB"}


class MATVariant(MAT):
    """MAT with layers chosen by name from `layers.py`. It also takes all of MAT's arguments.

    `attention` names one layer for the even blocks and one for the odd. "MA" uses `dilations`, so it also covers SMA.
    """

    saved_as = "MAT"  # Its configuration and marker buffers tell it apart, so with MAT's layers it takes MAT's weights.

    def __init__(
        self,
        attention: Sequence[str] = ("MA", "MA"),
        ffn: str = "MSConvStar",
        lab: str = "LAB",
        window_size: int = 8,
        **keys: Any,
    ) -> None:
        super().__init__(**keys)
        pair = isinstance(attention, (list, tuple)) and len(attention) == 2
        require(pair, "attention", attention, "be a list of two names, for the even and the odd blocks")
        require(type(window_size) is int and window_size > 0, "window_size", window_size, "be a positive integer")
        self.config |= {"attention": as_lists(attention), "ffn": ffn, "lab": lab, "window_size": window_size}
        attentions = [self._select_layer("attention", name, f"attention{i}") for i, name in enumerate(attention)]
        new_ffn, new_lab = self._select_layer("ffn", ffn, "ffn"), self._select_layer("lab", lab, "lab")
        group: Any
        for group in self.body:
            if new_lab:
                group.lab = new_lab(self.config)
            for i, block in enumerate(group.mabs):
                if attentions[i % 2]:
                    block.attn = attentions[i % 2](self.config, self.config["dilations"][i % 2], self.ops)
                if new_ffn:
                    block.ffn = new_ffn(self.config)

    def _select_layer(self, place: str, name: str, prefix: str) -> Any:
        """Return the class registered as `name` and record the choice in a buffer, or None for the paper's layer."""
        names = [PUBLISHED[place], *VARIANTS[place]]
        require(name in names, place, name, f"be one of {', '.join(names)}, or a class of yours with @variant")
        if name == PUBLISHED[place]:
            return None
        # A variant may have the same shapes as MAT. This state dict key keeps loaders from confusing their weights.
        self.register_buffer(f"{prefix}_is_{name}", torch.ones(1))
        return VARIANTS[place][name]


# Option files are checked against the signature, so it must list MAT's arguments instead of `**keys`.
_OWN, _INHERITED = (inspect.signature(network).parameters for network in (MATVariant, MAT))
MATVariant.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [parameter for name, parameter in {**_INHERITED, **_OWN}.items() if name != "keys"]
)
