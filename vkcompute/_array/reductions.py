"""Sums, means and extremes along axes."""

from functools import partial
from math import inf, prod
from typing import Any

from .._base.checks import count
from .._base.dtypes import FLOAT32, INT32, INT64
from .._base.tensor import Bounds, Shape, iota, row_major
from .._kernels.elementwise import COPY, MAX, MIN, Elementwise, Function
from .arithmetic import (
    ADD,
    DIFFERENCE_TIMES,
    SQUARED_DIFFERENCE,
    SUBTRACT,
    WHERE,
    arithmetic,
    check_no_overflow,
)
from .array import Array, Axes, backend_of, tensor_of, wrap
from .autograd import record
from .indexing import along, sliced
from .operands import apply, arrays, converted, is_integer, result_type, run, type_of
from .shapes import axes_of_array, broadcast_to, reshape

IS_EXTREME = Function(13, lambda a, extreme: (a == extreme) | (a != a))


def one_over(count: int) -> float:
    return 1 / count if count > 0 else inf


def _finished(result: Array, axes: Shape, keepdims: bool) -> Array:
    if keepdims:
        return result
    return reshape(result, [n for axis, n in enumerate(result.shape) if axis not in axes])


def sum_of(self: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    (x,) = arrays(self)
    axes, shape = axes_of_array(x, axis), x.shape
    result = arithmetic(COPY, x, over=axes) if axes or is_integer(x) else apply(COPY, x)
    return _finished(record(result, (x, lambda g: broadcast_to(g, shape))), axes, keepdims)


def mean_of(self: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    (x,) = arrays(self)
    axes, shape = axes_of_array(x, axis), x.shape
    scale = one_over(prod(shape[axis] for axis in axes))
    result = apply(COPY, x, over=axes, scale=scale)
    return _finished(record(result, (x, lambda g: broadcast_to(g * scale, shape))), axes, keepdims)


def centre(x: Array, axes: Shape) -> Array:
    """The mean, with no history, for subtracting from x.

    It sums the differences from the first element, so its error follows their spread.
    """
    items = [slice(1 if axis in axes else None) for axis in range(x.ndim)]
    first = wrap(tensor_of(x).at(sliced(tensor_of(x).layout, items))) if x.size else 0.0
    share = one_over(prod(x.shape[axis] for axis in axes))
    return apply(ADD, apply(SUBTRACT, x, first, over=axes, scale=share), first)


def variance_of(self: Any, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    """The sum of squared distances from the mean, over the count minus `ddof`."""
    (x,) = arrays(self)
    axes = axes_of_array(x, axis)
    mean, scale = centre(x, axes), one_over(prod(x.shape[i] for i in axes) - count("ddof", ddof))

    def pull_back(g: Array, x: Array, mean: Array) -> Array:
        return apply(DIFFERENCE_TIMES, x, mean, g, scale=2 * scale)

    result = apply(SQUARED_DIFFERENCE, x, mean, over=axes, scale=scale)
    return _finished(record(result, (x, pull_back, x, mean)), axes, keepdims)


def extreme(x: Array, axes: Shape, reduction: int = MAX) -> Array:
    if any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"an empty axis of shape {x.shape} has no largest or smallest element")
    type_ = result_type(x)
    return apply(COPY, x, over=axes, reduction=reduction, integers=type_.is_integer, type_=type_)


def _extreme_of(x: Any, axis: Axes, keepdims: bool, reduction: int) -> Array:
    (x,) = arrays(x)
    axes = axes_of_array(x, axis)

    def shared_among_ties(g: Array, x: Array, y: Array) -> Array:
        ties = apply(IS_EXTREME, x, y)
        return ties * (g / apply(COPY, ties, over=axes))

    y = extreme(x, axes, reduction)
    return _finished(record(y, (x, shared_among_ties, x, y)), axes, keepdims)


def max_of(self: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return _extreme_of(self, axis, keepdims, MAX)


def min_of(self: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return _extreme_of(self, axis, keepdims, MIN)


def argmax_of(self: Any, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The first of the largest, or the first NaN, as int32. With no axis, in row-major order."""
    (x,) = arrays(self)
    axes = axes_of_array(x, None if axis is None else [axis])
    lengths = tuple(n if i in axes else 1 for i, n in enumerate(x.shape))
    strides = tuple(stride if i in axes else 0 for i, stride in enumerate(row_major(lengths)))
    is_largest = apply(IS_EXTREME, x, extreme(x, axes), integers=is_integer(x), type_=INT32)
    inputs = is_largest, wrap(iota(backend_of(x), x.shape, strides)), prod(lengths) - 1
    result = apply(WHERE, *inputs, over=axes, reduction=MIN, integers=True)
    tensor_of(result).storage.bounds = Bounds(0, 0, prod(lengths) - 1)
    return _finished(result, axes, keepdims)


def scan(x: Array, axis: int, function: Function = ADD, backwards: bool = False) -> Array:
    """Running sums, or products or extremes, by Brent and Kung: two passes for each doubling."""
    sums = converted(x, INT32 if is_integer(x) else FLOAT32)
    tensor_of(sums).storage.changed()
    length = x.shape[axis]
    strides = [1 << level for level in range(max(0, length.bit_length() - 1))]
    up_sweep = [(stride, 2 * stride - 1) for stride in strides]
    down_sweep = [(stride, 3 * stride - 1) for stride in reversed(strides)]
    for stride, first in up_sweep + down_sweep:
        if targets := range(first, length, 2 * stride):
            start, stop = (
                (length - 1 - targets[-1], length - first) if backwards else (first, length)
            )
            shift = stride if backwards else -stride
            total, term = (
                along(sums, axis, slice(start + by, stop + by, 2 * stride)) for by in (0, shift)
            )
            run(Elementwise(function, is_integer(x)), tensor_of(total), total, term)
    return sums


def cumsum(x: Any, axis: int | None = None) -> Array:
    """The running sums along an axis. With no axis, those of all elements in row-major order."""
    (x,) = arrays(x)
    if axis is None:
        x, axis = reshape(x, x.size), 0
    (own,) = axes_of_array(x, [axis])
    sums = scan(x, own)
    if type_of(x) is INT64:
        check_no_overflow(sums, scan(converted(x, FLOAT32), own))
    return record(sums, (x, partial(scan, axis=own, backwards=True)))
