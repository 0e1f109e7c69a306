"""Simplifies a nest of loops, and cuts it into boxes that one dispatch can take."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from ..._backend import Shape
from ..._maths import Strided, reach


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


def boxes(
    axes: Sequence[Axis], rooms: Sequence[float], longest: Sequence[float]
) -> Iterator[tuple[Shape, Shape]]:
    """The corner and shape of each box, in order. Cuts keep quads whole where they can.

    In a box, no operand reaches further than its room, and no axis is longer than allowed.
    """
    strides = list(zip(*(axis.strides for axis in axes), strict=True))
    waiting = [([0] * len(axes), [axis.length for axis in axes])]
    while waiting:
        corner, shape = waiting.pop()
        axis = _axis_to_cut(shape, strides, rooms, longest)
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
    shape: list[int], strides: list[Shape], rooms: Sequence[float], longest: Sequence[float]
) -> int | None:
    for own, room in zip(strides, rooms, strict=True):
        if room < inf and reach(shape, own) > room:
            return max(range(len(shape)), key=lambda axis: (shape[axis] - 1) * own[axis])
    return next((axis for axis, most in enumerate(longest) if shape[axis] > most), None)
