"""Softmax and layer normalization, with their derivatives in closed form."""

from math import prod
from typing import Any

import numpy as np

from .._array.arithmetic import DIFFERENCE_TIMES, MULTIPLY, MULTIPLY_ADD, SQUARED_DIFFERENCE
from .._array.array import Array
from .._array.autograd import record, unchanged
from .._array.functions import EXP
from .._array.operands import apply, arrays
from .._array.reductions import centre, extreme, one_over
from .._array.shapes import axes_of_array
from .._base.tensor import Shape
from .._kernels.elementwise import COPY, Function

EXP_OF_DIFFERENCE_OVER = Function(36, lambda a, b, c: np.exp(a - b) / c)
DIFFERENCE_MINUS_LOG = Function(37, lambda a, b, c: a - b - np.log(c))
INVERSE_ROOT_OF_SUM = Function(38, lambda a, b: 1 / np.sqrt(a + b))


def _max_and_sum(x: Array, axes: Shape) -> tuple[Array, Array]:
    largest = extreme(x, axes)
    return largest, apply(EXP_OF_DIFFERENCE_OVER, x, largest, 1.0, over=axes)


def softmax(x: Any, axis: int = -1) -> Array:
    """exp(x) / Σ exp(x) along the axis. It does not overflow, and −inf gives exactly 0."""
    (x,) = arrays(x)
    axes = axes_of_array(x, [axis])

    def pull_back(g: Array, y: Array) -> Array:
        return apply(DIFFERENCE_TIMES, g, apply(MULTIPLY, g, y, over=axes), y)

    y = apply(EXP_OF_DIFFERENCE_OVER, x, *_max_and_sum(x, axes))
    return record(y, (x, pull_back, y))


def log_softmax(x: Any, axis: int = -1) -> Array:
    (x,) = arrays(x)
    axes = axes_of_array(x, [axis])

    def pull_back(g: Array, y: Array) -> Array:
        return apply(MULTIPLY_ADD, apply(EXP, y), apply(COPY, g, over=axes, scale=-1), g)

    y = apply(DIFFERENCE_MINUS_LOG, x, *_max_and_sum(x, axes))
    return record(y, (x, pull_back, y))


def standardized(x: Array, axes: Shape, eps: float) -> Array:
    """(x − mean) / √(variance + ε)"""
    share = one_over(prod(x.shape[axis] for axis in axes))
    mean = centre(x, axes)
    variance = apply(SQUARED_DIFFERENCE, x, mean, over=axes, scale=share)
    factor = apply(INVERSE_ROOT_OF_SUM, variance, eps)

    def pull_back(g: Array, y: Array, factor: Array) -> Array:
        across = apply(MULTIPLY_ADD, y, apply(MULTIPLY, g, y, over=axes, scale=-share), g)
        return apply(DIFFERENCE_TIMES, across, apply(COPY, g, over=axes, scale=share), factor)

    y = apply(DIFFERENCE_TIMES, x, mean, factor)
    return record(y, (x, pull_back, y, factor))


def scaled_and_shifted(x: Array, weight: Array, bias: Array) -> Array:
    """The weight and bias have the shape of x's last axes."""
    leading, shape = range(x.ndim - weight.ndim), weight.shape
    return record(
        apply(MULTIPLY_ADD, x, weight, bias),
        (x, lambda g, weight: g * weight, weight),
        (weight, lambda g, x: apply(MULTIPLY, g, x, over=leading).reshape(shape), x),
        (bias, unchanged),
    )
