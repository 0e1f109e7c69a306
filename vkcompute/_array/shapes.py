"""Reshaping, transposing and broadcasting, which move no element unless they have to."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

from .._base.checks import integers
from .._base.tensor import Shape, broadcast_shape, dense, permuted, row_major, strided
from .array import Array, Axes, tensor_of, wrap
from .autograd import record, unchanged, view
from .operands import arrays, converted


def axes_of_array(array: Array, axes: Any) -> Shape:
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
    for length, stride in zip(array.shape, tensor_of(array).layout.strides, strict=True):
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
            if runs[0][0] == 1:
                del runs[0]
    return tuple(strides)


@lru_cache(maxsize=4096)
def _filled_in(asked: Shape, old: Shape) -> Shape:
    """With the length that -1 stands for."""
    known = prod(n for n in asked if n != -1)
    shape = tuple(prod(old) // known if n == -1 and known else n for n in asked)
    if asked.count(-1) > 1 or min(shape, default=0) < 0 or prod(shape) != prod(old):
        raise ValueError(f"cannot reshape {old} to {asked}")
    return shape


def reshape(x: Any, shape: Any) -> Array:
    (x,) = arrays(x)
    old = x.shape
    shape = _filled_in(integers("a shape's lengths", shape), old)
    source, layout = x, tensor_of(x).layout
    strides = None if layout.contiguous else _strides_after_reshape(x, shape)
    if strides is None and not layout.contiguous:
        source = record(converted(x), (x, unchanged))
        layout = tensor_of(source).layout
    result = view(source, strided(shape, strides or row_major(shape), layout.offset, layout.type))
    return record(result, (source, lambda g: reshape(g, old)))


def reshaped(x: Array, shape: Shape) -> Array:
    """As `reshape`, with no history. It is quicker, and a model calls it thousands of times."""
    tensor = tensor_of(x)
    if not tensor.layout.contiguous:
        return reshape(wrap(tensor), shape)
    return wrap(tensor.at(dense(shape, tensor.layout.type, tensor.layout.offset)))


def flatten(self: Any) -> Array:
    """A copy with one axis, as in NumPy."""
    (x,) = arrays(self)
    return reshape(record(converted(x), (x, unchanged)), x.size)


def squeeze(self: Any, axis: Axes = None) -> Array:
    """A view without these axes, or else without any, of length 1."""
    (x,) = arrays(self)
    axes = axes_of_array(x, axis)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise ValueError(f"cannot squeeze axis {axis} of shape {x.shape}, whose length is not 1")
    return reshape(x, [n for i, n in enumerate(x.shape) if n != 1 or i not in axes])


def broadcast_to(x: Any, shape: int | Sequence[int]) -> Array:
    """A view that repeats x along new leading axes, and along those of length 1."""
    (x,), wanted = arrays(x), integers("a shape's lengths", shape)
    if min(wanted, default=0) < 0 or broadcast_shape(x.shape, wanted) != wanted:
        raise ValueError(f"cannot broadcast shape {x.shape} to {wanted}")
    return record(view(x, tensor_of(x).layout.broadcast(wanted)), (x, unchanged))


def transpose(x: Any, axes: Any = None) -> Array:
    (x,) = arrays(x)
    order = tuple(reversed(range(x.ndim))) if axes is None else axes_of_array(x, axes)
    if len(order) != x.ndim:
        raise ValueError(
            f"transpose needs the order of all {x.ndim} axes, not {axes}; swapaxes swaps two"
        )
    result = view(x, permuted(tensor_of(x).layout, order))
    return record(result, (x, lambda g: transpose(g, [*map(order.index, range(len(order)))])))


def swapaxes(self: Any, first: int, second: int) -> Array:
    (x,) = arrays(self)
    order, (i,), (j,) = [*range(x.ndim)], axes_of_array(x, first), axes_of_array(x, second)
    order[i], order[j] = j, i
    return transpose(x, order)
