"""Matrix products on the CPU. A factor that is not plain float32 is widened a piece at a time."""

from functools import cache
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from .._base.dtypes import ElementType, HostArray, element_type, rounded
from .._base.interrupts import held_firmly
from .._base.slices import BLOCK_ELEMENTS, PART_ELEMENTS
from .._base.threads import Team
from .compiling import with_numba
from .nf4 import SHARING_A_SCALE, Quantized, dequantize

_FEW_USES, _FEW_ROWS = 4, 16
_WORTH_COMPILING = 2**16  # elements of a weight


def _load_loops() -> Any:
    from . import numba_products

    return numba_products


def _pieces(count: int, size: int, uses: float = inf) -> list[slice]:
    """Of `count` lines of this size. If each element has few uses, a piece fits the cache."""
    step = max(1, (2 * BLOCK_ELEMENTS if uses <= _FEW_USES else PART_ELEMENTS) // size)
    return [slice(start, start + step) for start in range(0, count, step)]


class _Weight(NamedTuple):
    """A 16-bit or quantized matrix, with its rows as they lie in memory."""

    values: Any  # or the blocks
    type: ElementType
    first: int
    pitch: int
    height: int
    width: int
    loops: Any  # the compiled ones, if they can take it

    def job(self, rows: range, result: HostArray, *factor: int) -> HostArray:
        own = self.values.ctypes.data, self.first + rows.start * self.pitch, self.pitch, len(rows)
        return np.array(
            [*own, self.width, result.ctypes.data, result.strides[0] // 4, *factor], "i8"
        )

    def widened(self, rows: range) -> HostArray:
        if self.loops is not None:
            result = np.empty((len(rows), self.width), np.float32)
            self.loops.widening_loop(self.type)(self.job(rows, result))
            return result
        if self.type.block_elements == 1:
            return rounded(self.values[rows.start : rows.stop], None)
        skipped = self.first // self.width
        own = range(skipped + rows.start, skipped + rows.stop)
        return dequantize(self.values, self.type, own, self.width)


def _as_weight(b: Any) -> tuple[_Weight, bool] | None:
    """b as a `_Weight`, and whether b is the transpose of that. None if it cannot be one."""
    if type(b) is Quantized:
        shape, strides, first, type_ = b.layout[:4]
        is_transposed, values = strides[1] > strides[0], b.blocks
        height, width = shape[::-1] if is_transposed else shape
        pitch, fits = width, width % SHARING_A_SCALE == 0
    elif b.itemsize == 2 and b.ndim == 2 and 2 in b.strides:
        is_transposed = b.strides[1] != 2
        values, type_ = b.T if is_transposed else b, element_type(b.dtype)
        (height, width), first, pitch, fits = values.shape, 0, values.strides[0] // 2, True
    else:
        return None
    is_compiled = fits and height * width >= _WORTH_COMPILING
    loops = with_numba(_load_loops) if is_compiled else None
    return _Weight(values, type_, first, pitch, height, width, loops), is_transposed


@cache
def _team(loop: Any, chunks: int) -> Team:
    """A team whose helpers spin between runs, since a token's products follow each other."""
    return Team(loop, np.full(chunks, 2**21 // chunks))


def multiply_on_cpu(
    result: HostArray, a: HostArray, b: Any, scale: float, adds: bool, rounding: ElementType | None
) -> None:
    """Into a float32 result."""
    if (found := _as_weight(b)) is None:
        return _in_pieces(result, a, b, scale, adds, rounding)
    (weight, is_transposed), a, uses = found, rounded(a, rounding), prod(a.shape[:-1])
    rounding = None if weight.type is rounding else rounding
    is_plain = weight.loops and result.ndim == 2 and scale == 1 and rounding is None
    if is_plain and is_transposed and uses <= _FEW_ROWS and weight.height % 4 == 0:
        if not adds:
            result[...] = 0
        a = np.ascontiguousarray(a)
        job = weight.job(range(weight.height), result, a.ctypes.data, len(a))
        team = _team(weight.loops.product_loop(weight.type), weight.loops.CHUNKS)
        with held_firmly:  # Its helpers write to the result until all is done.
            team.run(job)
        return None
    for rows in _pieces(weight.height, weight.width, uses):
        part = rounded(weight.widened(range(weight.height)[rows]), rounding)
        if is_transposed:
            _in_pieces(result[..., rows], a, part.T, scale, adds, None)
        else:
            _in_pieces(result, a[..., rows], part, scale, adds or rows.start > 0, None)
    return None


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
