"""Reshaping and transposing, which move no element unless they have to."""

from math import prod
from typing import Any

from .._array import Array
from .._backend import Shape
from .._checks import integers
from .._maths import row_major
from ._autograd import record
from ._launch import arrays, row_major_copy
from ._view import View, view


def axes_of(array: Array, axes: Any) -> Shape:
    """Counted from the front. None means all."""
    if axes is None:
        return tuple(range(array.ndim))
    given = integers("axes", axes)
    for axis in given:
        if not -array.ndim <= axis < array.ndim:
            raise ValueError(f"an array of shape {array.shape} has no axis {axis}")
    result = tuple(axis % array.ndim for axis in given)
    if len(set(result)) < len(result):
        raise ValueError(f"the axes {given} name one twice")
    return result


def _strides_after_reshape(array: Array, shape: Shape) -> Shape | None:
    """None if a new axis would span old ones that do not follow each other in memory."""
    runs: list[list[int]] = []
    for length, stride in zip(array.shape, array._strided.strides, strict=True):
        if runs and length > 1 and runs[-1][1] == length * stride:
            runs[-1] = [runs[-1][0] * length, stride]
        elif length > 1:
            runs.append([length, stride])
    strides = []
    for length in shape:
        if length == 1:
            strides.append(0)
        elif runs[0][0] % length:
            return None
        else:
            runs[0][0] //= length
            strides.append(prod(runs[0]))
            runs = runs[runs[0][0] == 1 :]
    return tuple(strides)


def reshape(x: Any, shape: Any) -> Array:
    (x,) = arrays(x)
    asked, old = integers("a shape's lengths", shape), x.shape
    known = prod(n for n in asked if n != -1)
    shape = tuple(x.size // known if n == -1 and known else n for n in asked)
    if asked.count(-1) > 1 or min(shape, default=0) < 0 or prod(shape) != x.size:
        raise ValueError(f"cannot reshape {old} to {asked}")
    source, strides = x, None
    if isinstance(x, View) and x.size and (strides := _strides_after_reshape(x, shape)) is None:
        source = row_major_copy(x)
    result = view(source, shape, source._strided.offset, strides or row_major(shape))
    return record(result, (x, lambda g: reshape(g, old)))


def transpose(x: Any, axes: Any = None) -> Array:
    (x,) = arrays(x)
    order = axes_of(x, axes)[:: -1 if axes is None else 1]
    if len(order) != x.ndim:
        raise ValueError(
            f"transpose needs the order of all {x.ndim} axes, not {axes}; swapaxes swaps two"
        )
    _, offset, strides = x._strided
    result = view(x, tuple(x.shape[i] for i in order), offset, tuple(strides[i] for i in order))
    return record(result, (x, lambda g: transpose(g, [*map(order.index, range(len(order)))])))


def swapaxes(x: Any, first: int, second: int) -> Array:
    (x,) = arrays(x)
    order, (i,), (j,) = [*range(x.ndim)], axes_of(x, first), axes_of(x, second)
    order[i], order[j] = j, i
    return transpose(x, order)
