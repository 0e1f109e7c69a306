"""The dispatches of the two matrix products in shaders/."""

from collections.abc import Sequence
from itertools import chain
from math import inf, prod
from typing import NamedTuple

from ..._backend import Shape
from ..._dtypes import FLOAT32
from ..._maths import Formula, Function, Strided, row_major
from ..watchdog import SECONDS_PER_FLOP
from . import elementwise
from .boxes import at_rank, axes_of, merged
from .launcher import Launcher, float_bits

_NOWHERE, _ALONG_INNER, _ALONG_OUTER = range(3)
_ROWS, _COLUMNS, _INNER = 2, 3, 4
# Older lavapipes end an invocation's loops after 65,535 turns. Shorter sums also round less.
_LONGEST_INNER = 4096
_ENOUGH_TILES = 64
# A product with few results, such as a weight's gradient, is split along its inner axis until it
# has about this many large tiles. One pass of the elementwise shader can add up to 32 parts.
_TILES_AFTER_A_SPLIT = 256
_SHORTEST_PART, _MOST_PARTS = 256, 32


class _Tiling(NamedTuple):
    shader: str
    workgroup_size: int
    across: int  # invocations in a row of the workgroup
    depth: int  # of one step along the inner axis
    row_blocks: int
    column_blocks: int

    def tiles(self, shape: Shape) -> int:
        height = 4 * self.row_blocks * self.workgroup_size // self.across
        width = 4 * self.column_blocks * self.across
        return prod(shape[:_ROWS]) * -(-shape[_ROWS] // height) * -(-shape[_COLUMNS] // width)


def _tiling(launcher: Launcher, shape: Shape) -> _Tiling:
    size = launcher.workgroup_size
    if launcher.software:
        return _Tiling("matmul-software", size, size, 4, 4 if shape[_ROWS] > 16 else 1, 16)
    large = _Tiling("matmul-gpu", size, 16, 16, 2, 2)
    if large.tiles(shape) >= _ENOUGH_TILES and min(shape[_ROWS:_INNER]) > 64:
        return large
    return large._replace(row_blocks=1, column_blocks=1)


def _has_quads(shape: Shape, offset: int, strides: Shape, axis: int) -> bool:
    others = (stride for i, stride in enumerate(strides) if i != axis)
    return strides[axis] == 1 and not any(n % 4 for n in (shape[axis], offset, *others))


def _quads(shape: Shape, offset: int, strides: Shape, outer: int) -> int:
    if _has_quads(shape, offset, strides, _INNER):
        return _ALONG_INNER
    return _ALONG_OUTER if _has_quads(shape, offset, strides, outer) else _NOWHERE


def multiply(launcher: Launcher, shape: Shape, scale: float, given: Sequence[Strided]) -> None:
    """`given` has the target, the two operands and perhaps a bias."""
    *batch, rows, columns, inner = shape
    tiles = -(-rows // 128) * -(-columns // 128)
    parts = min(_TILES_AFTER_A_SPLIT // tiles, inner // _SHORTEST_PART, _MOST_PARTS)
    if parts < 2 or launcher.software or prod(batch) > 1 or len(given) > 3:
        _multiply(launcher, shape, scale, given)
    else:
        target, a, b = (x._replace(strides=x.strides[-3:]) for x in given)
        _multiply_in_parts(launcher, shape[-3:], parts, scale, target, a, b)


def _multiply_in_parts(
    launcher: Launcher, shape: Shape, parts: int, scale: float, target: Strided, *factors: Strided
) -> None:
    """Split-K: parts of the inner axis run side by side, and are added in a fixed order."""
    rows, columns, inner = shape
    length = -(-inner // (32 * parts)) * 32  # Whole strips keep the loads aligned.
    whole, rest = divmod(inner, length)
    stack = (whole + (rest > 0), rows, columns)
    (memory,) = launcher.backend.allocate([(stack, FLOAT32)])
    partials = Strided(memory, 0, row_major(stack))
    operands = [partials._replace(strides=(*partials.strides, 0))]
    operands += [x._replace(strides=(length * x.strides[-1], *x.strides)) for x in factors]
    _multiply(launcher, (whole, rows, columns, length), 1.0, operands)
    if rest:
        last = [x._replace(offset=x.offset + whole * x.strides[0]) for x in operands]
        _multiply(launcher, (1, rows, columns, rest), 1.0, last)
    target = target._replace(strides=(0, *target.strides[:2]))
    elementwise.apply(launcher, Formula(Function.COPY, scale=scale), stack, (target, partials))


def _multiply(launcher: Launcher, shape: Shape, scale: float, given: Sequence[Strided]) -> None:
    operands = (*given, Strided(None, 0, (0,) * len(shape)))[:4]
    memories, all_axes = [operand.memory for operand in operands], axes_of(shape, operands)
    for batch, offsets in at_rank(merged(all_axes[:-3]), [x.offset for x in operands], 2):
        axes = batch + all_axes[-3:]
        strides = list(zip(*(axis.strides for axis in axes), strict=True))
        for box in launcher.boxes(axes, memories, offsets, [inf] * 4 + [_LONGEST_INNER]):
            tiling = _tiling(launcher, box.shape)
            constants = (
                tiling.workgroup_size,
                tiling.row_blocks,
                tiling.column_blocks,
                _quads(box.shape, box.offsets[1], strides[1], _ROWS),
                _quads(box.shape, box.offsets[2], strides[2], _COLUMNS),
                _has_quads(box.shape, box.offsets[0], strides[0], _COLUMNS),
                box.shape[_INNER] % tiling.depth != 0,
                memories[3] is not None,
            )
            words = [*box.shape[1:], float_bits(scale), box.corner[_INNER] > 0, 0]
            words += chain(box.offsets, *(axis.strides for axis in axes))
            tiles = tiling.tiles(box.shape)
            # A tile costs as much however little of it is used.
            results = tiles * 16 * tiling.workgroup_size * tiling.row_blocks * tiling.column_blocks
            seconds = results * (
                2 * box.shape[_INNER] * SECONDS_PER_FLOP + 4 * box.seconds_per_byte
            )
            launcher.dispatch(tiling.shader, constants, box, tiles, words, seconds)
