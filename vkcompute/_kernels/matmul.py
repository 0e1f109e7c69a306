"""Matrix products: shaders/matmul-gpu.comp and matmul-software.comp."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from math import inf, prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._base.dtypes import FLOAT32, NUMBER, HostArray
from .._base.slices import PART_ELEMENTS
from .._base.tensor import Shape
from .elementwise import COPY, Elementwise, nibbles, plan_elementwise
from .loops import at_rank, axes_of, merged, slices
from .op import Candidate, Operand, Strided, float_bits

if TYPE_CHECKING:
    from .plan import Plan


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


def _tiling(plan: Plan, shape: Shape) -> _Tiling:
    size = plan.workgroup_size
    if plan.software:
        return _Tiling("matmul-software", size, size, 4, 4 if shape[_ROWS] > 16 else 1, 16)
    large = _Tiling("matmul-gpu", size, 16, 16, 2, 2)
    if large.tiles(shape) >= _ENOUGH_TILES and min(shape[_ROWS:_INNER]) > 64:
        return large
    return large._replace(row_blocks=1, column_blocks=1)


def _has_vec4s(shape: Shape, offset: int, strides: Shape, axis: int) -> bool:
    others = (stride for i, stride in enumerate(strides) if i != axis)
    return strides[axis] == 1 and not any(n % 4 for n in (shape[axis], offset, *others))


def _vec4_axis(shape: Shape, offset: int, strides: Shape, outer: int) -> int:
    if _has_vec4s(shape, offset, strides, _INNER):
        return _ALONG_INNER
    return _ALONG_OUTER if _has_vec4s(shape, offset, strides, outer) else _NOWHERE


def _loops(outputs: Sequence[Operand], inputs: Sequence[Operand]) -> tuple[Shape, list[Strided]]:
    """The batch's axes, then rows, columns and inner. The operands are target, a, b and bias."""
    *batch, rows, columns = outputs[0].layout.shape
    inner, operands = inputs[0].layout.shape[-1], []
    # Each operand's matrix, and which of its two strides, or else 0, each of the three loops has.
    like_target = (rows, columns), (0, 1, 2)
    forms = like_target, ((rows, inner), (0, 2, 1)), ((inner, columns), (2, 1, 0)), like_target
    for operand, (matrix, order) in zip((*outputs, *inputs), forms, strict=False):
        x = operand.over((*batch, *matrix))
        own = (*x.strides[-2:], 0)
        operands.append(x._replace(strides=(*x.strides[:-2], *(own[i] for i in order))))
    return (*batch, rows, columns, inner), operands


def _parts(shape: Shape) -> int:
    *_, rows, columns, inner = shape
    tiles = -(-rows // 128) * -(-columns // 128)
    return min(_TILES_AFTER_A_SPLIT // tiles, inner // _SHORTEST_PART, _MOST_PARTS)


def _has_few_results(
    op: Matmul, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]
) -> bool:
    shape, operands = _loops(outputs, inputs)
    return not plan.software and _parts(shape) > 1 and prod(shape[:-3]) == 1 and len(operands) == 3


def _plan_whole(
    op: Matmul, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]
) -> None:
    shape, operands = _loops(outputs, inputs)
    _multiply(plan, shape, op.scale, operands)


def _plan_split(
    op: Matmul, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]
) -> None:
    """Split-K: parts of the inner axis run side by side, and are added in a fixed order."""
    shape, given = _loops(outputs, inputs)
    target, *factors = (x._replace(strides=x.strides[-3:]) for x in given)
    (rows, columns, inner), parts = shape[-3:], _parts(shape)
    length = -(-inner // (32 * parts)) * 32  # Whole strips keep the loads aligned.
    whole, rest = divmod(inner, length)
    stack = (whole + (rest > 0), rows, columns)
    partials = plan.allocate(stack, FLOAT32).over(stack)
    operands = [partials._replace(strides=(*partials.strides, 0))]
    operands += [x._replace(strides=(length * x.strides[-1], *x.strides)) for x in factors]
    _multiply(plan, (whole, rows, columns, length), 1.0, operands)
    if rest:
        last = [x._replace(offset=x.offset + whole * x.strides[0]) for x in operands]
        _multiply(plan, (1, rows, columns, rest), 1.0, last)
    target = target._replace(strides=(0, *target.strides[:2]))
    plan_elementwise(Elementwise(COPY, scale=op.scale), plan, stack, (target, partials))


def _multiply(plan: Plan, shape: Shape, scale: float, given: Sequence[Strided]) -> None:
    operands = (*given, Strided(-1, NUMBER, 0, (0,) * len(shape)))[:4]
    all_axes = axes_of(shape, operands)
    for batch, offsets in at_rank(merged(all_axes[:-3]), [x.offset for x in operands], 2):
        axes = batch + all_axes[-3:]
        strides = list(zip(*(axis.strides for axis in axes), strict=True))
        for part in slices(plan, axes, operands, offsets, [inf] * 4 + [_LONGEST_INNER]):
            tiling = _tiling(plan, part.shape)
            constants = (
                tiling.workgroup_size,
                tiling.row_blocks,
                tiling.column_blocks,
                _vec4_axis(part.shape, part.offsets[1], strides[1], _ROWS),
                _vec4_axis(part.shape, part.offsets[2], strides[2], _COLUMNS),
                _has_vec4s(part.shape, part.offsets[0], strides[0], _COLUMNS),
                part.shape[_INNER] % tiling.depth != 0,
                len(given) > 3,
                nibbles(x.type.code for x in given),
            )
            words = [*part.shape[1:], float_bits(scale), part.corner[_INNER] > 0, 0]
            words += chain(part.offsets, *(axis.strides for axis in axes))
            tiles = tiling.tiles(part.shape)
            # A tile costs as much however little of it is used.
            results = tiles * 16 * tiling.workgroup_size * tiling.row_blocks * tiling.column_blocks
            flop = 2 * results * part.shape[_INNER]
            plan.dispatch(
                tiling.shader, constants, part.regions, tiles, words, traffic=4 * results, flop=flop
            )


class Matmul(NamedTuple):
    """output = scale · a @ b + bias, from inputs (a, b) or (a, b, bias). It sums in float32."""

    scale: float = 1.0

    @property
    def candidates(self) -> Sequence[Candidate]:
        return [Candidate(_plan_split, _has_few_results), Candidate(_plan_whole)]

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        (result,), (a, b, *bias) = outputs, inputs
        with np.errstate(all="ignore"):
            for rows in _pieces(a, -2):
                left = a[..., rows, :].astype(np.float32, copy=False)
                for columns in _pieces(b, -1):
                    right = b[..., columns].astype(np.float32, copy=False)
                    np.matmul(left, right, out=result[..., rows, columns])
            if self.scale != 1:
                result *= self.scale
            for term in bias:
                result += term


def _pieces(operand: HostArray, axis: int) -> list[slice]:
    """A 16-bit operand is widened a piece at a time."""
    length = operand.shape[axis]
    step = length if operand.itemsize == 4 else max(1, PART_ELEMENTS * length // operand.size)
    return [slice(start, start + step) for start in range(0, length, step)]
