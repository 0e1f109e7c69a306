"""Matrix products. matmul_kernels.py has the kernels to choose from."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from math import inf, prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._base.dtypes import FLOAT32, NF4, ElementType, HostArray, widened
from .._base.slices import BLOCK_ELEMENTS, PART_ELEMENTS
from .._base.tensor import Shape
from . import matmul_kernels as kernels
from .elementwise import COPY, Elementwise, nibbles, plan_elementwise
from .loops import at_rank, axes_of, merged, slices
from .op import Operand, Strided, absent, float_bits
from .tuning import Choice

if TYPE_CHECKING:
    from .plan import Plan


_NOWHERE, _ALONG_INNER, _ALONG_OUTER = range(3)
_ROWS, _COLUMNS, _INNER = 2, 3, 4
_FEW_ROWS, _NARROW, _ENOUGH_TILES = 4, 32, 64
# A product with few results, such as a weight's gradient, is split along its inner axis until it
# has about this many large tiles. One pass of the elementwise shader can add up to 32 parts.
_TILES_AFTER_A_SPLIT = 256
_SHORTEST_PART, _MOST_PARTS = 256, 32
_PARTS_WORTH_A_COPY = 8  # of a bias, a residual or the sum so far


def _has_vec4s(shape: Shape, offset: int, strides: Shape, axis: int) -> bool:
    others = (stride for i, stride in enumerate(strides) if i != axis)
    return strides[axis] == 1 and not any(n % 4 for n in (shape[axis], offset, *others))


def _vec4_axis(shape: Shape, offset: int, strides: Shape, outer: int) -> int:
    if _has_vec4s(shape, offset, strides, _INNER):
        return _ALONG_INNER
    return _ALONG_OUTER if _has_vec4s(shape, offset, strides, outer) else _NOWHERE


def _loops(outputs: Sequence[Operand], inputs: Sequence[Operand]) -> tuple[Shape, list[Strided]]:
    """The batch's axes, then rows, columns and inner. The target is the first operand."""
    *batch, rows, columns = outputs[0].layout.shape
    inner, operands = inputs[0].layout.shape[-1], []
    # Each operand's matrix, and which of its two strides, or else 0, each of the three loops has.
    like_target = (rows, columns), (0, 1, 2)
    forms = (
        like_target,
        ((rows, inner), (0, 2, 1)),
        ((inner, columns), (2, 1, 0)),
        like_target,
        like_target,
    )
    for operand, (matrix, order) in zip((*outputs, *inputs), forms, strict=False):
        x = operand.over((*batch, *matrix))
        own = (*x.strides[-2:], 0)
        operands.append(x._replace(strides=(*x.strides[:-2], *(own[i] for i in order))))
    return (*batch, rows, columns, inner), operands


def _part_count(shape: Shape) -> int:
    *_, rows, columns, inner = shape
    tiles = -(-rows // 128) * -(-columns // 128)
    return min(_TILES_AFTER_A_SPLIT // tiles, inner // _SHORTEST_PART, _MOST_PARTS)


def _plan_split(
    plan: Plan, shape: Shape, scale: float, given: Sequence[Strided], terms: Sequence[Strided]
) -> None:
    """Split-K: parts of the inner axis run side by side, and are added in a fixed order."""
    target, *factors = (x._replace(strides=x.strides[-3:]) for x in given)
    (rows, columns, inner), parts = shape[-3:], min(_part_count(shape), _MOST_PARTS - len(terms))
    length = -(-inner // (32 * parts)) * 32  # Whole strips keep the loads aligned.
    whole, rest = divmod(inner, length)
    stack = (whole + (rest > 0) + len(terms), rows, columns)
    partials = plan.allocate(stack, FLOAT32, "partial products").over(stack)
    operands = [partials._replace(strides=(*partials.strides, 0))]
    operands += [x._replace(strides=(length * x.strides[-1], *x.strides)) for x in factors]
    _multiply(plan, (whole, rows, columns, length), scale, operands)
    if rest:
        last = [x._replace(offset=x.offset + whole * x.strides[0]) for x in operands]
        _multiply(plan, (1, rows, columns, rest), scale, last)
    for index, term in enumerate(terms, whole + (rest > 0)):
        layer = partials._replace(offset=index * rows * columns, strides=partials.strides[1:])
        own = term._replace(strides=term.strides[-3:-1])
        plan_elementwise(Elementwise(COPY), plan, stack[1:], (layer, own))
    target = target._replace(strides=(0, *target.strides[:2]))
    plan_elementwise(Elementwise(COPY), plan, stack, (target, partials))


def _multiply(
    plan: Plan,
    shape: Shape,
    scale: float,
    given: Sequence[Strided],
    adds: bool = False,
    ignores_batch: bool = False,
) -> None:
    operands = (*given, *[absent(len(shape))] * 2)[:5]
    kernel = _kernel_for(plan, shape[-3:] if ignores_batch else shape, [x.type for x in given[1:3]])
    all_axes = axes_of(shape, operands)
    for batch, offsets in at_rank(merged(all_axes[:-3]), [x.offset for x in operands], 2):
        axes = batch + all_axes[-3:]
        strides = list(zip(*(axis.strides for axis in axes), strict=True))
        longest = [inf] * 4 + [kernel.longest_inner]
        for part in slices(plan, axes, operands, offsets, longest, cuttable=5):
            constants = (
                kernel.workgroup_size,
                *kernel.blocks,
                _vec4_axis(part.shape, part.offsets[1], strides[1], _ROWS),
                _vec4_axis(part.shape, part.offsets[2], strides[2], _COLUMNS),
                _has_vec4s(part.shape, part.offsets[0], strides[0], _COLUMNS),
                part.shape[_INNER] % kernel.depth != 0,
                len(given) - 3,
                nibbles(x.type.code for x in given),
                *kernel.constants,
            )
            words = [*part.shape[1:], float_bits(scale), adds or part.corner[_INNER] > 0]
            words.append((part.offsets[4] - part.offsets[0]) % 2**32)
            words += chain(part.offsets[:4], *(axis.strides[:4] for axis in axes))
            tiles = kernel.tiles(part.shape)
            results = tiles * kernel.height * kernel.width  # A tile costs as much if it is ragged.
            flop = 2 * results * part.shape[_INNER]
            traffic = 4 * (
                results + tiles * kernel.width * part.shape[_INNER] * (kernel.height < 8)
            )
            plan.dispatch(
                kernel.shader,
                constants,
                part.regions,
                tiles,
                words,
                traffic=traffic,
                flop=flop,
                by_address=kernel.by_address,
            )


class Matmul(NamedTuple):
    """output = scale · a @ b + bias + residual. It sums in float32.

    The inputs are (a, b), (a, b, bias) or (a, b, bias, residual). The residual is float32, with the
    output's strides. With `adds`, the output's own values take the place of both. With
    `ignores_batch`, a matrix's result has the same bits however many others are beside it.
    """

    scale: float = 1.0
    adds: bool = False
    ignores_batch: bool = False

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        shape, operands = _loops(outputs, inputs)
        terms = operands[:1] if self.adds else operands[3:]
        may_split = prod(shape[:-3]) == 1 and not plan.software and shape[-3] > _FEW_ROWS
        may_split &= not self.ignores_batch
        if may_split and _part_count(shape) >= (_PARTS_WORTH_A_COPY if terms else 2):
            _plan_split(plan, shape, self.scale, operands[:3], terms)
        else:
            _multiply(plan, shape, self.scale, operands, self.adds, self.ignores_batch)

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        (result,), (a, b, *terms) = outputs, inputs
        with np.errstate(all="ignore"):
            if b.itemsize < 4 and b.ndim == 2 and b.strides[0] > b.strides[1] and a.itemsize == 4:
                # Whole rows of b are the quickest to widen, so this takes the inner axis in parts.
                for inner in pieces(len(b), b.shape[1], prod(a.shape[:-1])):
                    own = self._replace(adds=self.adds or inner.start > 0)
                    own._in_pieces(result, a[..., inner], widened(b[inner]))
            else:
                self._in_pieces(result, a, b)
            for term in terms:
                result += term

    def _in_pieces(self, result: HostArray, a: HostArray, b: HostArray) -> None:
        """A 16-bit operand is widened a piece at a time, and a large output is added to so."""
        (height, width), whole = result.shape[-2:], [slice(None)]
        across = a if a.itemsize < 4 else result if self.adds else None
        for rows in whole if across is None else pieces(height, across.size // height):
            left = widened(a[..., rows, :])
            for columns in whole if b.itemsize == 4 else pieces(width, b.size // width, height):
                right = widened(b[..., columns])
                own = result[..., rows, columns]
                part = np.matmul(left, right, out=None if self.adds else own)
                if self.scale != 1:
                    part *= self.scale
                if self.adds:
                    own += part


def pieces(count: int, size: int, uses: float = inf) -> list[slice]:
    """Of `count` lines of this size. If each element has few uses, a piece fits the cache."""
    step = max(1, (2 * BLOCK_ELEMENTS if uses <= _FEW_ROWS else PART_ELEMENTS) // size)
    return [slice(start, start + step) for start in range(0, count, step)]


LARGE = Choice("large product", kernels.for_large, Matmul())
SMALL = Choice("small product", kernels.for_small, Matmul())
NARROW = Choice("narrow product", kernels.for_narrow, Matmul())
FEW = Choice("product of few rows", kernels.for_few_rows, Matmul())
FLOAT16 = Choice("float16 product", kernels.for_float16, Matmul())


def _kernel_for(plan: Plan, shape: Shape, types: Sequence[ElementType]) -> kernels.Tiling:
    """`shape` ends with the rows, the columns and the inner length."""
    (rows, columns, _), choose = shape[-3:], plan.gpu.tuning.choose
    if rows <= (1 if plan.software else _FEW_ROWS):
        return choose(FEW)
    if columns <= _NARROW < rows:
        return choose(NARROW)
    is_float16 = min(rows, columns) > _NARROW and all(
        x.dtype == np.float16 or x is NF4 for x in types
    )
    if is_float16 and (kernel := choose(FLOAT16)) is not kernels.AS_FLOAT32:
        return kernel
    if plan.software:
        return choose(LARGE if rows > 16 else SMALL)
    fills_the_device = min(rows, columns) > 64 and choose(LARGE).tiles(shape) >= _ENOUGH_TILES
    return choose(LARGE if fills_the_device else SMALL)
