"""Softmax, LayerNorm and RMSNorm, with their derivatives in closed form."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from .._array.arithmetic import DIFFERENCE_TIMES, MULTIPLY, MULTIPLY_ADD, SQUARED_DIFFERENCE
from .._array.array import Array, backend_of, tensor_of, wrap
from .._array.autograd import Fused, record, record_jointly
from .._array.functions import EXP
from .._array.operands import activation_type, apply, arrays, as_row_major, computed, with_rows
from .._array.reductions import centre, extreme, one_over
from .._array.shapes import axes_of_array
from .._base.dtypes import FLOAT32, ElementType
from .._base.tensor import Shape, dense, empty
from .._kernels.elementwise import COPY, Function
from .._kernels.rows import (
    Normalize,
    NormalizeGradient,
    NormalizeParameterGradients,
    Softmax,
    SoftmaxGradient,
)

EXP_OF_DIFFERENCE_OVER = Function(36, lambda a, b, c: np.exp(a - b) / c)
DIFFERENCE_MINUS_LOG = Function(37, lambda a, b, c: a - b - np.log(c))
INVERSE_ROOT_OF_SUM = Function(38, lambda a, b: 1 / np.sqrt(a + b))


def _in_one_pass(x: Array, width: int) -> bool:
    """Whether the fused kernels take rows this wide. Others take several elementwise passes."""
    return bool(x.size) and width <= backend_of(x).widest_row


def _softmax(x: Any, axis: int, logarithm: bool) -> Array:
    (x,) = arrays(x)
    axes = axes_of_array(x, [axis])
    is_fused = axes == (x.ndim - 1,) and _in_one_pass(x, x.shape[-1])

    def pull_back(g: Array, y: Array) -> Array:
        if is_fused:
            return computed(SoftmaxGradient(logarithm), y.shape, y, with_rows(g))
        if logarithm:
            return apply(MULTIPLY_ADD, apply(EXP, y), apply(COPY, g, over=axes, scale=-1), g)
        return apply(DIFFERENCE_TIMES, g, apply(MULTIPLY, g, y, over=axes), y)

    if is_fused:
        y = computed(Softmax(logarithm), x.shape, with_rows(x), None, None)
    else:
        largest = extreme(x, axes)
        total = apply(EXP_OF_DIFFERENCE_OVER, x, largest, 1.0, over=axes)
        y = apply(DIFFERENCE_MINUS_LOG if logarithm else EXP_OF_DIFFERENCE_OVER, x, largest, total)
    return record(y, (x, pull_back, y))


def softmax(x: Any, axis: int = -1) -> Array:
    """exp(x) / Σ exp(x) along the axis. It does not overflow, and −inf gives exactly 0."""
    return _softmax(x, axis, logarithm=False)


def log_softmax(x: Any, axis: int = -1) -> Array:
    return _softmax(x, axis, logarithm=True)


def normalized(
    x: Array,
    axes: int,
    weight: Any,
    bias: Any,
    eps: float,
    centres: bool,
    type_: ElementType = FLOAT32,
    zero_centered: bool = False,
) -> Array:
    """(x − mean) / √(variance + ε) · weight + bias, over this many last axes.

    The weight and the bias may be None. Without `centres` the mean is taken to be 0.
    """
    shape, width = x.shape, prod(own := x.shape[x.ndim - axes :])
    if not _in_one_pass(x, width):
        y = _standardized(x, tuple(range(x.ndim - axes, x.ndim)), eps, centres)
        y = y if weight is None else y * weight + y if zero_centered else y * weight
        y = y if bias is None else y + bias
        return y if type_ is FLOAT32 else y.astype(type_.dtype)
    of_x = activation_type(x)

    def matrix(z: Any) -> Any:
        return None if z is None else with_rows(z.detach().reshape(-1, width))

    def pull_back(
        g: Array, wanted: Sequence[bool], rows: Array, scales: Any, statistics: Array
    ) -> Any:
        g = matrix(g)

        def plus(*total: Array) -> Array:
            given = rows, scales, g, statistics, *[matrix(as_row_major(z, FLOAT32)) for z in total]
            op = NormalizeGradient(centres, zero_centered)
            return computed(op, rows.shape, *given, type_=of_x).reshape(shape)

        gradients: list[Any] = [Fused(plus), None, None]
        if wanted[1] or wanted[2]:
            both = computed(NormalizeParameterGradients(), (2, width), rows, g, statistics)
            gradients[1:] = both[0].reshape(own), both[1].reshape(own)
        return gradients

    backend, inputs = backend_of(x), [*map(matrix, (x, weight, bias))]
    target = empty(backend, inputs[0].shape, type_)
    statistics = empty(backend, (x.size // width, 2))
    given = [None if z is None else tensor_of(z) for z in inputs]
    backend.launch(Normalize(centres, eps, zero_centered), [target, statistics], given)
    result = wrap(target.at(dense(shape, type_)))
    return record_jointly(result, (x, weight, bias), pull_back, *inputs[:2], wrap(statistics))


def _standardized(x: Array, axes: Shape, eps: float, centres: bool) -> Array:
    share = one_over(prod(x.shape[axis] for axis in axes))
    mean = centre(x, axes) if centres else 0.0
    variance = apply(SQUARED_DIFFERENCE, x, mean, over=axes, scale=share)
    factor = apply(INVERSE_ROOT_OF_SUM, variance, eps)

    def pull_back(g: Array, y: Array, factor: Array) -> Array:
        across = apply(MULTIPLY_ADD, y, apply(MULTIPLY, g, y, over=axes, scale=-share), g)
        mean = apply(COPY, g, over=axes, scale=share) if centres else 0.0
        return apply(DIFFERENCE_TIMES, across, mean, factor)

    y = apply(DIFFERENCE_TIMES, x, mean, factor)
    return record(y, (x, pull_back, y, factor))
