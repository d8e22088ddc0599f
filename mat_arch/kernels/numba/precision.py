"""What differs between computing in fp32 and in bf16. The kernels are written once, in these terms.

A word is the 32 bits of one lane: one value in fp32, or two in bf16. A packed feature map or panel holds neighbouring
channels in one word, so in bf16 it is a float32 tensor with half as many channels. Sums are always in fp32.
"""

from typing import Any, NamedTuple

import torch

from mat_arch.kernels.numba.functions import exp2, make_gelu, normal_tail, rough_exp2, rough_normal_tail
from mat_arch.kernels.numba.launch import step
from mat_arch.kernels.numba.simd import matmul, matmul_pairs, pair_columns, pair_rows, unpair_columns


class Precision(NamedTuple):
    name: str
    per_word: int  # values in a word
    pack: Any  # converts a block's columns to words
    unpack: Any
    pack_rows: Any  # converts two rows of words to words that each hold one channel of both rows
    matmul: Any  # multiplies blocks of words
    exp2: Any
    gelu: Any
    gelu_and_slope: Any

    def __str__(self) -> str:
        return self.name

    @property
    def saved_as(self) -> torch.dtype:
        """The dtype under which autograd saves words, so that a hook that rounds floats leaves pairs alone."""
        return torch.float32 if self.per_word == 1 else torch.int32

    def or_fp32_if_odd(self, *channels: int) -> "Precision":
        """Return this precision if groups of so many channels fill whole words, and otherwise fp32."""
        return FP32 if any(count % self.per_word for count in channels) else self


_same = step(lambda block: block)
FP32 = Precision("fp32", 1, _same, _same, _same, matmul, exp2, *make_gelu(normal_tail, exp2))
BF16 = Precision(
    "bf16",
    2,
    pair_columns,
    unpair_columns,
    pair_rows,
    matmul_pairs,
    rough_exp2,
    *make_gelu(rough_normal_tail, rough_exp2),
)
