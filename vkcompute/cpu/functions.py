"""The elementwise functions in NumPy; shaders/include/functions.glsl has their twins."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._maths import Function as F
from .._numerics.random import random_bits

_NORMAL_PEAK = 0.39894228
_GELU_LINEAR, _GELU_CUBIC = 1.59576912, 0.07135482


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _normal_below(x: Any) -> Any:
    """NumPy has no erf. This is formula 7.1.26 of Abramowitz and Stegun."""
    t = 1 / (1 + 0.23164189 * np.abs(x))
    series = 1.42141374 + t * (-1.45315203 + t * 1.06140543)
    tail = 0.5 * t * (0.25482959 + t * (-0.28449674 + t * series)) * np.exp(-0.5 * x * x)
    return np.where(x < 0, tail, 1 - tail)


def _gelu_gate(x: Any) -> Any:
    return _sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))


def _gelu_tanh_slope(x: Any) -> Any:
    gate = _gelu_gate(x)
    return gate + x * gate * (1 - gate) * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x)


def _random_below(counter: Any, key: Any, threshold: Any) -> Any:
    return random_bits(counter.astype(np.uint32), key.astype(np.uint32)) >> 8 < threshold


FUNCTIONS: dict[F, Callable[..., Any]] = {
    F.COPY: lambda a: a,
    F.ADD: np.add,
    F.SUBTRACT: np.subtract,
    F.MULTIPLY: np.multiply,
    F.NEGATIVE: np.negative,
    F.ABS: np.abs,
    F.MAXIMUM: np.maximum,
    F.MINIMUM: np.minimum,
    F.EQUAL: np.equal,
    F.NOT_EQUAL: np.not_equal,
    F.LESS: np.less,
    F.LESS_EQUAL: np.less_equal,
    F.WHERE: np.where,
    F.IS_PEAK: lambda a, peak: (a == peak) | (a != a),
    F.RANDOM_BELOW: _random_below,
    F.DIVIDE: np.divide,
    F.POWER: np.power,
    F.SIGN: np.sign,
    F.EXP: np.exp,
    F.LOG: np.log,
    F.SQRT: np.sqrt,
    F.SIN: np.sin,
    F.COS: np.cos,
    F.TANH: np.tanh,
    F.SIGMOID: _sigmoid,
    F.RELU: lambda x: np.maximum(x, 0),
    F.GELU: lambda x: x * _normal_below(x),
    F.GELU_TANH: lambda x: x * _gelu_gate(x),
    F.TANH_GRADIENT: lambda g, y: g * (1 - y * y),
    F.SIGMOID_GRADIENT: lambda g, y: g * y * (1 - y),
    F.RELU_GRADIENT: lambda g, y: np.where(y != 0, g, 0),
    F.GELU_GRADIENT: lambda g, x: g * (_normal_below(x) + x * _NORMAL_PEAK * np.exp(-0.5 * x * x)),
    F.GELU_TANH_GRADIENT: lambda g, x: g * _gelu_tanh_slope(x),
    F.MULTIPLY_ADD: lambda a, b, c: a * b + c,
    F.DIFFERENCE_TIMES: lambda a, b, c: (a - b) * c,
    F.SQUARED_DIFFERENCE: lambda a, b: np.square(a - b),
    F.EXP_OF_DIFFERENCE_OVER: lambda a, b, c: np.exp(a - b) / c,
    F.DIFFERENCE_MINUS_LOG: lambda a, b, c: a - b - np.log(c),
    F.INVERSE_ROOT_OF_SUM: lambda a, b: 1 / np.sqrt(a + b),
}
