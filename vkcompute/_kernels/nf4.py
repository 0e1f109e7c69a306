"""Products with weights in 4-bit NormalFloat (Dettmers and others, QLoRA).

The weights lie in row-major order, in blocks of 64. A block is nine words: eight with the codes,
the first in the lowest bits, and then the float32 scale, which is its largest magnitude.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._base.dtypes import NF4, HostArray
from .._base.slices import BLOCK_ELEMENTS
from .._base.tensor import strided
from .matmul import Matmul, pieces
from .op import Operand

if TYPE_CHECKING:
    from .plan import Plan

_BLOCK, _WORDS = NF4.block_elements, NF4.block_bytes // 4
_VALUES = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
_PAIRS = np.stack([np.tile(_VALUES, 16), _VALUES.repeat(16)], 1).view(np.uint64)[:, 0]  # by byte


def quantize(weights: HostArray) -> HostArray:
    """The blocks, as rows of int32. Each code is that of the nearest value."""
    flat, blocks = weights.reshape(-1), np.empty((-(-weights.size // _BLOCK), _WORDS), np.int32)
    for start in range(0, flat.size, BLOCK_ELEMENTS):
        part = flat[start : start + BLOCK_ELEMENTS].astype(np.float32)
        part = np.pad(part, (0, -part.size % _BLOCK)).reshape(-1, _BLOCK)
        scales = np.abs(part).max(1, keepdims=True)
        if not np.isfinite(scales).all():
            raise ValueError("weights that are infinite or NaN cannot be quantized")
        part *= 1 / np.maximum(scales, np.float32(1e-38))
        codes = np.zeros(part.shape, np.uint8)
        for bound in (_VALUES[:-1] + _VALUES[1:]) / 2:
            codes += (part > bound).view(np.uint8)
        own = blocks[start // _BLOCK :][: len(part)]
        own[:, :-1] = (codes[:, ::2] | codes[:, 1::2] << 4).view(np.int32)
        own[:, -1:] = scales.view(np.int32)
    return blocks


def dequantize(blocks: HostArray, rows: range, width: int) -> HostArray:
    """These rows of the matrix, in float32."""
    first, skipped = divmod(rows.start * width, _BLOCK)
    own = blocks[first : -(-rows.stop * width // _BLOCK)]
    values = _PAIRS.take(own.view(np.uint8)[:, : _BLOCK // 2]).view(np.float32)
    values *= own.view(np.float32)[:, -1:]
    return values.reshape(-1)[skipped : skipped + len(rows) * width].reshape(-1, width)


class NF4Matmul(NamedTuple):
    """As `Matmul`, of a matrix and the blocks of a weight, which is `transposed` or not."""

    transposed: bool

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        a, blocks, *terms = inputs
        shape = inner, columns = a.layout.shape[-1], outputs[0].layout.shape[-1]
        layout = strided(shape, (1, inner) if self.transposed else (columns, 1), 0, NF4)
        Matmul().plan(plan, outputs, [a, Operand(blocks.slot, layout), *terms])

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        (result,), (a, blocks, *terms) = outputs, inputs
        height, width = (result.shape[1], a.shape[1])[:: 1 if self.transposed else -1]
        for rows in pieces(height, width, len(a)):
            weights = dequantize(blocks, range(height)[rows], width)
            if self.transposed:
                Matmul().on_cpu([result[:, rows]], [a, weights.T])
            else:
                Matmul(adds=rows.start > 0).on_cpu([result], [a[:, rows], weights])
        for term in terms:
            result += term
