"""Simplifies a nest of loops, and cuts it into slices whose operands each fit in one binding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from operator import mul
from typing import TYPE_CHECKING, NamedTuple

from .._base.tensor import Shape, extent
from .op import Strided, alignment

if TYPE_CHECKING:
    from .plan import Plan, Region


class Axis(NamedTuple):
    length: int
    strides: Shape  # one for each operand


def axes_of(shape: Shape, operands: Sequence[Strided]) -> list[Axis]:
    return [*map(Axis, shape, zip(*(operand.strides for operand in operands), strict=True))]


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The same elements in the same order, on as few axes as the strides allow."""
    result: list[Axis] = []
    for length, strides in axes:
        if length == 1:
            continue
        if result and result[-1].strides == tuple(length * stride for stride in strides):
            length *= result.pop().length
        result.append(Axis(length, strides))
    return result


def at_rank(
    axes: Sequence[Axis], offsets: Sequence[int], rank: int
) -> Iterator[tuple[list[Axis], Sequence[int]]]:
    """Exactly `rank` axes, with offsets. If there are more, the host loops over the shortest."""
    if len(axes) <= rank:
        yield [Axis(1, (0,) * len(offsets))] * (rank - len(axes)) + list(axes), offsets
        return
    rest = list(axes)
    length, strides = rest.pop(rest.index(min(rest)))
    for i in range(length):
        yield from at_rank(rest, [o + i * s for o, s in zip(offsets, strides, strict=True)], rank)


class Slice(NamedTuple):
    """Part of a nest of loops. Each operand has an offset and, if it has memory, a binding."""

    corner: Shape
    shape: Shape
    regions: list[Region | None]
    offsets: list[int]


def slices(
    plan: Plan,
    axes: Sequence[Axis],
    operands: Sequence[Strided],
    offsets: Sequence[int],
    longest: Sequence[float] = (),
    targets: Sequence[int] = (0,),
    *,
    cuttable: int,
    touches_little: bool = False,
) -> Iterator[Slice]:
    """Dispatch each slice before taking the next.

    `targets` are the operands that are written. Only the first `cuttable` axes are cut. If the
    work `touches_little` of a large operand, more slices are worth it to keep its copies short.
    """
    whole = [axis.length for axis in axes]
    operands = [
        x._replace(offset=offset, strides=tuple(axis.strides[i] for axis in axes))
        for i, (x, offset) in enumerate(zip(operands, offsets, strict=True))
    ]
    large = [(x, most) for x in operands if (most := plan.capacity(x, whole)) < inf]
    next_cut = partial(
        _next_cut, large, plan.gpu.largest_binding, longest, cuttable, touches_little
    )
    for corner, shape in _cuts(whole, next_cut):
        part, copies_back = Slice(corner, shape, [], []), []
        for index, (slot, type_, offset, strides) in enumerate(operands):
            first = offset + sum(map(mul, corner, strides))
            if not operands[index].has_memory:
                part.regions.append(None)
                part.offsets.append(first)
                continue
            start = type_.bytes_for(first - first % alignment(type_))
            stop = type_.bytes_for(first + extent(shape, strides))
            region, copies = plan.binding(slot, start, stop, purpose=("window", index))
            if index in targets:
                copies_back += copies
            part.regions.append(region)
            part.offsets.append(first - type_.elements_in(start))
        yield part
        for source, target in copies_back:
            plan.copy(source, target)


def _cuts(
    whole: list[int], next_cut: Callable[[list[int], list[int]], tuple[int, int] | None]
) -> Iterator[tuple[Shape, Shape]]:
    """The corner and shape of each slice, in order."""
    waiting = [([0] * len(whole), whole.copy())]
    while waiting:
        corner, shape = waiting.pop()
        if (found := next_cut(corner, shape)) is None:
            yield tuple(corner), tuple(shape)
            continue
        (axis, cut), later = found, (corner.copy(), shape.copy())
        later[0][axis] += cut
        later[1][axis] -= cut
        shape[axis] = cut
        waiting += [later, (corner, shape)]


def _next_cut(
    large: Sequence[tuple[Strided, float]],
    block_bytes: int,
    longest: Sequence[float],
    cuttable: int,
    touches_little: bool,
    corner: list[int],
    shape: list[int],
) -> tuple[int, int] | None:
    """An axis, and where to cut it. Cuts keep vec4s whole where they can.

    `large` has the operands that fill several blocks, each with its capacity. What straddles two
    blocks has to be copied, so a cut goes to the end of a block if that saves enough.
    """
    for x, capacity in large:
        first, size = x.offset + sum(map(mul, corner, x.strides)), extent(shape, x.strides)
        block = x.type.elements_in(block_bytes)
        if (room := block - first % block) >= size and x.type.block_elements == 1:
            continue
        axis = max(range(cuttable), key=lambda i: (shape[i] - 1) * x.strides[i])
        length, stride = shape[axis], x.strides[axis]
        line = size - (length - 1) * stride
        if line <= stride and length > 4 and x.type.block_elements == 1:
            cut = max(0, (room - line) // stride + 1) // 4 * 4
            if touches_little or cut * stride >= room or (size > capacity and 2 * cut >= length):
                return axis, max(4, cut)
        if size > capacity:
            return axis, _half(length)
    too_long = (axis for axis, most in enumerate(longest) if shape[axis] > most)
    return next(((axis, _half(shape[axis])) for axis in too_long), None)


def _half(length: int) -> int:
    return -(-length // 8) * 4 if length > 4 else length // 2
