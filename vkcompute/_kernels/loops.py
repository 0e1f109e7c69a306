"""Simplifies a nest of loops, and cuts it into slices whose operands each fit in one binding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
    cuttable: int | None = None,
) -> Iterator[Slice]:
    """Dispatch each slice before taking the next.

    `targets` are the operands that are written. Only the first `cuttable` axes are cut.
    """
    whole = [axis.length for axis in axes]
    operands = [
        x._replace(offset=offset, strides=tuple(axis.strides[i] for axis in axes))
        for i, (x, offset) in enumerate(zip(operands, offsets, strict=True))
    ]
    for corner, shape in _cuts(
        axes, [plan.capacity(x, whole) for x in operands], longest, cuttable
    ):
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
            copies_back += copies * (index in targets)
            part.regions.append(region)
            part.offsets.append(first - type_.elements_in(start))
        yield part
        for source, target in copies_back:
            plan.copy(source, target)


def _cuts(
    axes: Sequence[Axis],
    capacities: Sequence[float],
    longest: Sequence[float],
    cuttable: int | None,
) -> Iterator[tuple[Shape, Shape]]:
    """The corner and shape of each slice, in order. Cuts keep vec4s whole where they can.

    In a slice, no operand's extent exceeds its capacity, and no axis is longer than allowed.
    """
    strides = list(zip(*(axis.strides for axis in axes), strict=True))
    waiting = [([0] * len(axes), [axis.length for axis in axes])]
    while waiting:
        corner, shape = waiting.pop()
        axis = _axis_to_cut(shape, strides, capacities, longest, cuttable)
        if axis is None:
            yield tuple(corner), tuple(shape)
            continue
        cut = -(-shape[axis] // 8) * 4 if shape[axis] > 4 else shape[axis] // 2
        later = corner.copy(), shape.copy()
        later[0][axis] += cut
        later[1][axis] -= cut
        shape[axis] = cut
        waiting += [later, (corner, shape)]


def _axis_to_cut(
    shape: list[int],
    strides: list[Shape],
    capacities: Sequence[float],
    longest: Sequence[float],
    cuttable: int | None,
) -> int | None:
    for own, most in zip(strides, capacities, strict=True):
        if most < inf and extent(shape, own) > most:
            return max(range(len(shape))[:cuttable], key=lambda axis: (shape[axis] - 1) * own[axis])
    return next((axis for axis, most in enumerate(longest) if shape[axis] > most), None)
