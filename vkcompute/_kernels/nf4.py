"""Weights in 4-bit NormalFloat (Dettmers and others, QLoRA). Each 64 of them share a scale.

They lie in row-major order, in blocks of words. The codes come first, eight to a word, from its
lowest bits. The last word of a block has its scales:

- NF4 has 64 weights in a block, and their largest magnitude as a float32.
- PACKED_NF4 has 256. Each of its four scales is a float with three bits of exponent and three of
  mantissa, so an outlier costs its neighbours nothing unless it is 128 times as large. The last
  byte is added to those exponents, which gives a float32's.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._base.dtypes import NF4, ElementType, HostArray
from .._base.slices import BLOCK_ELEMENTS
from .._base.tensor import Layout, strided

SHARING_A_SCALE = 64
_SCALE_SHIFTS = 6 * np.arange(4, dtype=np.uint32)
_VALUES = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
PAIRS = np.stack([np.tile(_VALUES, 16), _VALUES.repeat(16)], 1).view(np.uint64)[:, 0]  # by byte


def _packed(scales: HostArray) -> HostArray:
    """A word for each row of four."""
    rounded = (scales.view(np.int32) + 2**19 >> 20).clip(None, 8 * 255 - 1)  # to a finite float
    exponents = (rounded.max(1, keepdims=True) // 8 - 7).clip(1, None)
    fields = (rounded - 8 * exponents).clip(0, None).astype(np.uint32) << _SCALE_SHIFTS
    words: HostArray = fields.sum(1, np.uint32, keepdims=True) | exponents.astype(np.uint32) << 24
    return words


def _scales(words: HostArray, type_: ElementType) -> HostArray:
    if type_ is NF4:
        return words.view(np.float32)
    return ((words >> 24 << 23) + ((words >> _SCALE_SHIFTS & 63) << 20)).view(np.float32)


def quantize(weights: HostArray, type_: ElementType = NF4) -> HostArray:
    """The blocks, as rows of int32. Each code is that of the nearest value."""
    flat, size = weights.reshape(-1), type_.block_elements
    blocks = np.empty((-(-flat.size // size), type_.block_bytes // 4), np.int32)
    for start in range(0, flat.size, BLOCK_ELEMENTS):
        part = flat[start : start + BLOCK_ELEMENTS].astype(np.float32)
        part = np.pad(part, (0, -part.size % size)).reshape(-1, SHARING_A_SCALE)
        scales = np.abs(part).max(1, keepdims=True)
        if not np.isfinite(scales).all():
            raise ValueError("weights that are infinite or NaN cannot be quantized")
        words = scales.view(np.uint32) if type_ is NF4 else _packed(scales.reshape(-1, 4))
        part *= 1 / np.maximum(_scales(words, type_).reshape(-1, 1), np.float32(1e-38))
        codes = np.zeros(part.shape, np.uint8)
        for bound in (_VALUES[:-1] + _VALUES[1:]) / 2:
            codes += (part > bound).view(np.uint8)
        own = blocks[start // size :][: part.size // size]
        own[:, :-1] = (codes[:, ::2] | codes[:, 1::2] << 4).view(np.int32).reshape(len(own), -1)
        own[:, -1:] = words.view(np.int32)
    return blocks


def dequantize(blocks: HostArray, type_: ElementType, rows: range, width: int) -> HostArray:
    """These rows of the matrix, in float32."""
    size = type_.block_elements
    first, skipped = divmod(rows.start * width, size)
    own = blocks.reshape(-1, type_.block_bytes // 4)[first : -(-rows.stop * width // size)]
    values = PAIRS.take(own.view(np.uint8)[:, : size // 2]).view(np.float32)
    values = values.reshape(-1, SHARING_A_SCALE)
    values *= _scales(own.view(np.uint32)[:, -1:], type_).reshape(-1, 1)
    return values.reshape(-1)[skipped : skipped + len(rows) * width].reshape(-1, width)


class Quantized(NamedTuple):
    """A quantized matrix on the host, its transpose, or a stack of either."""

    blocks: HostArray
    layout: Layout

    def matrix(self, index: int) -> Quantized:
        shape, strides, offset, type_ = self.layout[:4]
        layout = strided(shape[1:], strides[1:], offset + index * strides[0], type_)
        return Quantized(self.blocks, layout)
