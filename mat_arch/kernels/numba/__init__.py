"""The CPU back end. `docs/architecture.md` explains the layout that its kernels share."""

from mat_arch.kernels.numba.layers import (
    attention,
    attention_block,
    conv,
    device_refusal,
    local_block,
    refusal,
    star_block,
)

__all__ = ["attention", "attention_block", "conv", "device_refusal", "local_block", "refusal", "star_block"]
