"""Mathematical functions and activations. Each is a line of GLSL, and an entry here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._base.checks import choice
from .._kernels.elementwise import Function
from .._kernels.rows import SwigluGradient
from .arithmetic import DIVIDE, LOG, MULTIPLY
from .array import Array, backend_of
from .autograd import record, record_jointly, wants_gradient
from .operands import activation_type, apply, arrays, computed, float_type, with_rows
from .shapes import reshaped

_DENSITY_AT_0 = 0.39894228  # of the normal distribution
_GELU_LINEAR, _GELU_CUBIC = 1.59576912, 0.07135482


def _unary(
    function: Function,
    x: Any,
    pull_back: Callable[[Array, Array], Array] | Function,
    of_result: bool = False,
    in_float32: bool = False,
) -> Array:
    """`pull_back` takes the result's gradient, and then the input or else the result.

    Under autocast, a function is `in_float32` if its results need that type's range.
    """
    (x,) = arrays(x)
    y = apply(function, x, type_=None if in_float32 else float_type(x))
    if isinstance(pull_back, Function):
        pull_back = partial(apply, pull_back, type_=activation_type(x))
    return record(y, (x, pull_back, y if of_result else x))


EXP = Function(18, np.exp)


def exp(x: Any) -> Array:
    return _unary(EXP, x, MULTIPLY, of_result=True, in_float32=True)


def log(x: Any) -> Array:
    return _unary(LOG, x, DIVIDE, in_float32=True)


# torch's models use these, and bring their own derivatives.
LOG1P, EXPM1, ATAN2 = Function(51, np.log1p), Function(52, np.expm1), Function(53, np.arctan2)

SQRT = Function(20, np.sqrt)


def sqrt(x: Any) -> Array:
    return _unary(SQRT, x, partial(apply, DIVIDE, scale=0.5), of_result=True)


RSQRT = Function(39, lambda x: 1 / np.sqrt(x))


def rsqrt(x: Any) -> Array:
    """1 / √x."""

    def pull_back(g: Array, y: Array) -> Array:
        return apply(MULTIPLY, g * y, y * y, scale=-0.5)

    return _unary(RSQRT, x, pull_back, of_result=True, in_float32=True)


SIN, COS = Function(21, np.sin), Function(22, np.cos)


def sin(x: Any) -> Array:
    return _unary(SIN, x, lambda g, x: g * cos(x))


def cos(x: Any) -> Array:
    return _unary(COS, x, lambda g, x: apply(MULTIPLY, g, sin(x), scale=-1))


TANH, TANH_GRADIENT = Function(23, np.tanh), Function(28, lambda g, y: g * (1 - y * y))


def tanh(x: Any) -> Array:
    return _unary(TANH, x, TANH_GRADIENT, of_result=True)


SIGMOID = Function(24, lambda x: 1 / (1 + np.exp(-x)))
SIGMOID_GRADIENT = Function(29, lambda g, y: g * y * (1 - y))


def sigmoid(x: Any) -> Array:
    return _unary(SIGMOID, x, SIGMOID_GRADIENT, of_result=True)


def _silu_slope(x: Any) -> Any:
    gate = SIGMOID.numpy(x)
    return gate * (1 + x * (1 - gate))


SILU_TIMES = Function(43, lambda x, factor: x / (1 + np.exp(-x)) * factor)
SILU_GRADIENT = Function(44, lambda g, x, factor: g * _silu_slope(x) * factor)


def silu(x: Any) -> Array:
    """x · sigmoid(x)."""
    return _gated(arrays(x)[0], 1.0)


def swiglu(gate: Any, up: Any) -> Array:
    """silu(gate) · up in one pass, as in the feed-forward block of a Llama."""
    return _gated(*arrays(gate, up))


def _gated(gate: Array, up: Any) -> Array:
    y = apply(SILU_TIMES, gate, up, type_=float_type(gate, up))
    type_, up_type, width = activation_type(gate), activation_type(up), y.shape[-1] if y.ndim else 0

    def to_both(g: Array, wanted: object, gate: Array, up: Array) -> list[Array]:
        rows = [with_rows(reshaped(x, (x.size // width, width))) for x in (gate, up, g)]
        both = computed(SwigluGradient(), (len(rows[0]), 2 * width), *rows, type_=type_)
        return [both[:, :width].reshape(g.shape), both[:, width:].reshape(g.shape)]

    are_alike = wants_gradient(gate) and wants_gradient(up) and gate.shape == up.shape
    if are_alike and type_ is up_type and 0 < 2 * width <= backend_of(y).widest_row:
        return record_jointly(y, (gate, up), to_both, gate, up)
    return record(
        y,
        (gate, partial(apply, SILU_GRADIENT, type_=type_), gate, up),
        (up, lambda g, gate: apply(SILU_TIMES, gate, g, type_=up_type), gate),
    )


RELU = Function(25, lambda x: np.maximum(x, 0))
RELU_GRADIENT = Function(30, lambda g, y: np.where(y != 0, g, 0))
THRESHOLD_GRADIENT = Function(50, lambda g, x, threshold: np.where(x <= threshold, 0, g))


def relu(x: Any) -> Array:
    return _unary(RELU, x, RELU_GRADIENT, of_result=True)


def _normal_below(x: Any) -> Any:
    """NumPy has no erf. This is formula 7.1.26 of Abramowitz and Stegun."""
    t = 1 / (1 + 0.23164189 * np.abs(x))
    series = 1.42141374 + t * (-1.45315203 + t * 1.06140543)
    tail = 0.5 * t * (0.25482959 + t * (-0.28449674 + t * series)) * np.exp(-0.5 * x * x)
    return np.where(x < 0, tail, 1 - tail)


def _erf(x: Any) -> Any:
    """Near 0 that formula has too few correct digits, and the series takes over."""
    s = x * x
    tail = 0.11283792 - s * (0.02686617 - s * (0.00522398 - s * 0.00085483))
    formula = np.sign(x) * (1 - 2 * _normal_below(-1.41421356 * np.abs(x)))
    return np.where(s < 0.25, x * (1.12837917 - s * (0.37612639 - s * tail)), formula)


ERF = Function(40, _erf)


def erf(x: Any) -> Array:
    """The error function."""
    return _unary(ERF, x, lambda g, x: apply(MULTIPLY, g, exp(-(x**2)), scale=1.12837917))


def _gelu_gate(x: Any) -> Any:
    return SIGMOID.numpy(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))


def _gelu_tanh_slope(x: Any) -> Any:
    gate = _gelu_gate(x)
    return gate + x * gate * (1 - gate) * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x)


GELU = Function(26, lambda x: x * _normal_below(x))
GELU_TANH = Function(27, lambda x: x * _gelu_gate(x))
GELU_GRADIENT = Function(
    31, lambda g, x: g * (_normal_below(x) + x * _DENSITY_AT_0 * np.exp(-0.5 * x * x))
)
GELU_TANH_GRADIENT = Function(32, lambda g, x: g * _gelu_tanh_slope(x))


def gelu(x: Any, approximate: str = "none") -> Array:
    """x times the normal distribution's integral up to x, or with "tanh" GPT-2's form of that."""
    if choice("approximate", approximate, ("none", "tanh")) == "tanh":
        return _unary(GELU_TANH, x, GELU_TANH_GRADIENT)
    return _unary(GELU, x, GELU_GRADIENT)
