"""Matrix products on the CPU. A factor that is not plain float32 is widened a piece at a time."""

from math import inf, prod
from typing import Any

import numpy as np

from .._base.dtypes import ElementType, HostArray, rounded
from .._base.slices import BLOCK_ELEMENTS, PART_ELEMENTS
from .nf4 import Quantized, dequantize

_FEW_USES = 4


def _pieces(count: int, size: int, uses: float = inf) -> list[slice]:
    """Of `count` lines of this size. If each element has few uses, a piece fits the cache."""
    step = max(1, (2 * BLOCK_ELEMENTS if uses <= _FEW_USES else PART_ELEMENTS) // size)
    return [slice(start, start + step) for start in range(0, count, step)]


def multiply_on_cpu(
    result: HostArray, a: HostArray, b: Any, scale: float, adds: bool, rounding: ElementType | None
) -> None:
    """Into a float32 result. Whole rows of b, as it lies in memory, are the quickest to widen."""
    uses = prod(a.shape[:-1])
    if type(b) is Quantized:
        (inner, columns), strides, a = b.layout.shape, b.layout.strides, rounded(a, rounding)
        is_transposed = strides[1] > strides[0]
        height, width = (columns, inner) if is_transposed else (inner, columns)
        stored = range(first := b.layout.offset // width, first + height)
        for rows in _pieces(height, width, uses):
            part = rounded(dequantize(b.blocks, b.layout.type, stored[rows], width), rounding)
            if is_transposed:
                _in_pieces(result[..., rows], a, part.T, scale, adds, None)
            else:
                _in_pieces(result, a[..., rows], part, scale, adds or rows.start > 0, None)
    elif b.itemsize < 4 and b.ndim == 2 and b.strides[0] > b.strides[1] and a.itemsize == 4:
        for rows in _pieces(len(b), b.shape[1], uses):
            pair = rounded(a[..., rows], rounding), rounded(b[rows], rounding)
            _in_pieces(result, *pair, scale, adds or rows.start > 0, None)
    else:
        _in_pieces(result, a, b, scale, adds, rounding)


def _in_pieces(
    result: HostArray, a: HostArray, b: HostArray, scale: float, adds: bool, rounding: Any
) -> None:
    """A large result is added to in pieces too."""
    (height, width), whole = result.shape[-2:], [slice(None)]
    across = a if a.itemsize < 4 or rounding else result if adds else None
    is_plain = b.itemsize == 4 and not rounding
    for rows in whole if across is None else _pieces(height, across.size // height):
        left = rounded(a[..., rows, :], rounding)
        for columns in whole if is_plain else _pieces(width, b.size // width, height):
            own = result[..., rows, columns]
            part = np.matmul(left, rounded(b[..., columns], rounding), out=None if adds else own)
            if scale != 1:
                part *= scale
            if adds:
                own += part
