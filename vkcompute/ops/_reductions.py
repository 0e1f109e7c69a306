"""Sums, means and extremes along axes."""

from math import inf, prod
from typing import Any

from .._array import Array
from .._backend import Shape
from .._contents import Extremes
from .._dtypes import INT32
from .._maths import Function as F
from .._maths import Reduction, row_major
from ._autograd import record
from ._launch import Positions, apply, arrays, is_integer
from ._shapes import axes_of, reshape
from ._view import broadcast_to


def one_over(count: int) -> float:
    return 1 / count if count else inf


def _finished(result: Array, axes: Shape, keepdims: bool) -> Array:
    if keepdims:
        return result
    return reshape(result, [n for axis, n in enumerate(result.shape) if axis not in axes])


def total(x: Any, axis: Any, keepdims: bool) -> Array:
    (x,) = arrays(x)
    axes, shape = axes_of(x, axis), x.shape
    result = apply(F.COPY, x, over=axes, integers=is_integer(x))
    return _finished(record(result, (x, lambda g: broadcast_to(g, shape))), axes, keepdims)


def mean(x: Any, axis: Any, keepdims: bool) -> Array:
    (x,) = arrays(x)
    axes, shape = axes_of(x, axis), x.shape
    scale = one_over(prod(shape[axis] for axis in axes))
    result = apply(F.COPY, x, over=axes, scale=scale)
    return _finished(record(result, (x, lambda g: broadcast_to(g * scale, shape))), axes, keepdims)


def peak(x: Array, axes: Shape, reduction: Reduction = Reduction.MAX) -> Array:
    if any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"an empty axis of shape {x.shape} has no largest or smallest element")
    return apply(F.COPY, x, over=axes, reduction=reduction, integers=is_integer(x))


def _extreme(x: Any, axis: Any, keepdims: bool, reduction: Reduction) -> Array:
    (x,) = arrays(x)
    axes = axes_of(x, axis)

    def shared_among_ties(g: Array, x: Array, y: Array) -> Array:
        at_peak = apply(F.IS_PEAK, x, y)
        return at_peak * (g / apply(F.COPY, at_peak, over=axes))

    y = peak(x, axes, reduction)
    return _finished(record(y, (x, shared_among_ties, x, y)), axes, keepdims)


def largest(x: Any, axis: Any, keepdims: bool) -> Array:
    return _extreme(x, axis, keepdims, Reduction.MAX)


def smallest(x: Any, axis: Any, keepdims: bool) -> Array:
    return _extreme(x, axis, keepdims, Reduction.MIN)


def argmax(x: Any, axis: int | None, keepdims: bool) -> Array:
    """The first of the largest, or the first NaN."""
    (x,) = arrays(x)
    axes = axes_of(x, None if axis is None else [axis])
    lengths = tuple(n if i in axes else 1 for i, n in enumerate(x.shape))
    strides = tuple(stride * (i in axes) for i, stride in enumerate(row_major(lengths)))
    at_peak = apply(F.IS_PEAK, x, peak(x, axes), integers=is_integer(x), dtype=INT32)
    inputs = at_peak, Positions(x.shape, strides), prod(lengths) - 1
    result = apply(F.WHERE, *inputs, over=axes, reduction=Reduction.MIN, integers=True)
    result._contents.extremes = Extremes(0, 0, prod(lengths) - 1)
    return _finished(result, axes, keepdims)
