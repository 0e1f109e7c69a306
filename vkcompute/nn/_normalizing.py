"""Softmax and layer normalization, with their derivatives in closed form."""

from math import prod
from typing import Any

from .._array import Array
from .._backend import Shape
from .._maths import Function as F
from ..ops._autograd import record, unchanged
from ..ops._launch import apply, arrays
from ..ops._reductions import one_over, peak
from ..ops._shapes import axes_of


def _peak_and_total(x: Array, axes: Shape) -> tuple[Array, Array]:
    largest = peak(x, axes)
    return largest, apply(F.EXP_OF_DIFFERENCE_OVER, x, largest, 1.0, over=axes)


def softmax(x: Any, axis: int = -1) -> Array:
    """exp(x) / Σ exp(x) along the axis. It does not overflow, and −inf gives exactly 0."""
    (x,) = arrays(x)
    axes = axes_of(x, [axis])

    def pull_back(g: Array, y: Array) -> Array:
        return apply(F.DIFFERENCE_TIMES, g, apply(F.MULTIPLY, g, y, over=axes), y)

    y = apply(F.EXP_OF_DIFFERENCE_OVER, x, *_peak_and_total(x, axes))
    return record(y, (x, pull_back, y))


def log_softmax(x: Any, axis: int = -1) -> Array:
    (x,) = arrays(x)
    axes = axes_of(x, [axis])

    def pull_back(g: Array, y: Array) -> Array:
        return apply(F.MULTIPLY_ADD, apply(F.EXP, y), apply(F.COPY, g, over=axes, scale=-1), g)

    y = apply(F.DIFFERENCE_MINUS_LOG, x, *_peak_and_total(x, axes))
    return record(y, (x, pull_back, y))


def standardized(x: Array, axes: Shape, eps: float) -> Array:
    """(x − mean) / √(variance + ε)"""
    share = one_over(prod(x.shape[axis] for axis in axes))
    mean = apply(F.COPY, x, over=axes, scale=share)
    variance = apply(F.SQUARED_DIFFERENCE, x, mean, over=axes, scale=share)
    factor = apply(F.INVERSE_ROOT_OF_SUM, variance, eps)

    def pull_back(g: Array, y: Array, factor: Array) -> Array:
        across = apply(F.MULTIPLY_ADD, y, apply(F.MULTIPLY, g, y, over=axes, scale=-share), g)
        return apply(F.DIFFERENCE_TIMES, across, apply(F.COPY, g, over=axes, scale=share), factor)

    y = apply(F.DIFFERENCE_TIMES, x, mean, factor)
    return record(y, (x, pull_back, y, factor))


def scaled_and_shifted(x: Array, weight: Array, bias: Array) -> Array:
    """The weight and bias have the shape of x's last axes."""
    leading, shape = range(x.ndim - weight.ndim), weight.shape
    return record(
        apply(F.MULTIPLY_ADD, x, weight, bias),
        (x, lambda g, weight: g * weight, weight),
        (weight, lambda g, x: apply(F.MULTIPLY, g, x, over=leading).reshape(shape), x),
        (bias, unchanged),
    )
