"""Views of a plan's operands. They move nothing."""

from typing import Any

from .._base.tensor import Shape, row_major, strided
from .op import Operand


def view(x: Operand, shape: Shape, strides: Shape, shift: int = 0) -> Operand:
    return Operand(x.slot, strided(shape, strides, x.layout.offset + shift, x.layout.type))


def reshaped(x: Operand, shape: Shape) -> Operand:
    """Of one that is row-major."""
    return view(x, shape, row_major(shape))


def part(x: Operand, index: tuple[Any, ...]) -> Operand:
    """The index has slices for the last axes, and may start with an ellipsis."""
    shape, strides, shift = [*x.layout.shape], [*x.layout.strides], 0
    count = len(index) - 1 if index[0] is ... else len(index)
    for axis in range(-count, 0):
        own = range(shape[axis])[index[axis]]
        shift += own.start * strides[axis]
        shape[axis], strides[axis] = len(own), own.step * strides[axis]
    return view(x, tuple(shape), tuple(strides), shift)


def permuted(x: Operand, *order: int) -> Operand:
    shape, strides = (tuple(own[axis] for axis in order) for own in x.layout[:2])
    return view(x, shape, strides)


def grouped(x: Operand, groups: int, axis: int) -> Operand:
    """With this axis of channels as two: the groups, and the channels of one."""
    shape, strides = [*x.layout.shape], [*x.layout.strides]
    shape[axis : axis + 1] = groups, (share := shape[axis] // groups)
    strides.insert(axis, share * strides[axis])
    return view(x, tuple(shape), tuple(strides))
