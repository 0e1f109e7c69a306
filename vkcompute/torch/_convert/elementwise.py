"""torch's elementwise operations, with its arguments, where they differ from ours.

A function here may return any type. `as_type` then gives its result the one that torch would.
"""

from collections.abc import Callable
from functools import reduce
from math import pi
from typing import Any

import torch

from ... import nn, ops
from ..._array import arithmetic
from ..._array.array import Array, backend_of, tensor_of
from ..._array.autograd import record
from ..._array.operands import apply, as_floats, converted, filled, is_integer, is_mask, operands
from ..._array.ranges import check_values
from ..._base.dtypes import FLOAT32, INT32
from ..._base.tensor import Shape
from ..._engine.backend import Backend
from ..._kernels.elementwise import Function
from ..._kernels.value_check import ValueCheck
from ...nn._losses import SOFTPLUS
from ...nn._random import uniform


def as_type(x: Array, dtype: torch.dtype) -> Array:
    """Floats of any width, masks, or integers that wrap around as a narrow type's would."""
    if dtype.is_floating_point:
        return as_floats(x)
    if dtype == torch.bool:
        return x if is_mask(x) else x != 0
    if not is_integer(x):
        check(~(abs(x) >= 2.0**31), "a float is beyond the range of int32, in which integers work")
    x = converted(x, INT32) if is_mask(x) or not is_integer(x) else x
    if dtype.itemsize > 2:
        return x
    limits = torch.iinfo(dtype)
    return ((x - limits.min) & (limits.max - limits.min)) + limits.min


def same(x: Array, *_: object) -> Array:
    return x


def check(condition: Array | bool, message: str = "an assertion in the model failed") -> None:
    if isinstance(condition, Array):
        check_values(tensor_of(condition != 0), ValueCheck(1, 1, ValueError, message))
    elif not condition:
        raise ValueError(message)


def _checked(function: Function, operation: Callable[..., Array], a: Any, b: Any) -> Array:
    """torch's integers have 64 bits, so ours must not wrap around, as they would in a hash."""
    a, b = operands(a, b)
    result = operation(a, b)
    counts = function is arithmetic.ADD and result.size == 1 and isinstance(b, int) and b == 1
    if is_integer(result) and result.size and not (counts or is_mask(a) or is_mask(b)):
        arithmetic.check_no_overflow(result, apply(function, a, b))
    return result


def mul(a: Any, b: Any) -> Array:
    return _checked(arithmetic.MULTIPLY, arithmetic.multiply, a, b)


def times(x: Array, factor: float) -> Array:
    return x if factor == 1 else mul(x, factor)


def _scaled(x: Any, alpha: float) -> Any:
    return times(x, alpha) if isinstance(x, Array) else x * alpha


def add(a: Any, b: Any, alpha: float = 1) -> Array:
    return _checked(arithmetic.ADD, arithmetic.add, a, _scaled(b, alpha))


def sub(a: Any, b: Any, alpha: float = 1) -> Array:
    return _checked(arithmetic.SUBTRACT, arithmetic.subtract, a, _scaled(b, alpha))


def pow(base: Any, exponent: Any) -> Array:
    a, b = operands(base, exponent)
    if not (is_integer(a) and is_integer(b)):
        return arithmetic.power(a, b)
    return reduce(mul, [a] * min(b, 32 + b % 2), full_like(a, 1))  # Beyond that, only 1 stays.


def _stepwise(function: Function, x: Array) -> Array:
    return x if is_integer(x) else record(apply(function, x), (x, lambda g: g * 0.0))


def floor(x: Array) -> Array:
    return _stepwise(arithmetic.FLOOR, x)


def ceil(x: Array) -> Array:
    return -floor(-x)


def trunc(x: Array) -> Array:
    return ops.where(x < 0, ceil(x), floor(x))


def round(x: Array, decimals: int = 0) -> Array:
    return (
        round(x * 10.0**decimals) / 10.0**decimals if decimals else _stepwise(arithmetic.ROUND, x)
    )


def sign(x: Array) -> Array:
    return (x > 0) - (x < 0) if is_integer(x) else _stepwise(arithmetic.SIGN, x)


def div(a: Any, b: Any, rounding_mode: str | None = None) -> Array:
    a, b = operands(a, b)
    if rounding_mode is None:
        return arithmetic.divide(a, b)
    if is_integer(a) and is_integer(b):
        check(b != 0, "an integer was divided by zero")
        below = apply(arithmetic.FLOOR_DIVIDE, a, b, integers=True)
        is_rounded_down = (below < 0) & (below * b != a)
        return below if rounding_mode == "floor" else arithmetic.add(below, is_rounded_down)
    # A device's division is not exact, and 6 / 3 must not become 1.
    nearest = round(a / b)
    size = abs(nearest) - (abs(nearest * b) > abs(a))
    towards_zero: Array = size * sign(nearest)
    if rounding_mode == "trunc":
        return towards_zero
    return arithmetic.subtract(towards_zero, (a - towards_zero * b) * b < 0)


def remainder(a: Any, b: Any) -> Array:
    return arithmetic.subtract(a, div(a, b, "floor") * b)


def fmod(a: Any, b: Any) -> Array:
    return arithmetic.subtract(a, div(a, b, "trunc") * b)


def bitwise_xor(a: Any, b: Any) -> Array:
    return arithmetic.subtract(a | b, a & b)


def logical(operation: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: operation(as_type(a, torch.bool), as_type(b, torch.bool))


def _with_slope(values: Array, x: Array, slope: Callable[[Array], Array]) -> Array:
    """For a formula whose own derivative would be inexact, or NaN in a branch that is not taken."""
    return record(values.detach(), (x, lambda g, x: g * slope(x), x))


def log1p(x: Array) -> Array:
    t = x.detach() / (x.detach() + 2.0)
    series = 2 * t * (1 + t**2 * (1 / 3 + t**2 * (1 / 5 + t**2 * (1 / 7))))
    values = ops.where(abs(t) < 0.125, series, ops.log(x.detach() + 1.0))
    return _with_slope(values, x, lambda x: 1 / (x + 1))


def expm1(x: Array) -> Array:
    return _with_slope(ops.tanh(x.detach() / 2) * (ops.exp(x.detach()) + 1), x, ops.exp)


def softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    scaled = times(x, beta)
    smooth = _with_slope(apply(SOFTPLUS, scaled), scaled, nn.sigmoid)
    return ops.where(scaled > threshold, x, times(smooth, 1 / beta))


def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    below = alpha * expm1(times(ops.where(x > 0, 0, x), input_scale))
    return times(ops.where(x > 0, x, below), scale)


def hardtanh(x: Array, min_val: float = -1, max_val: float = 1) -> Array:
    return ops.where(x <= min_val, min_val, ops.where(x >= max_val, max_val, x))


def xlogy(x: Any, y: Any) -> Array:
    x, y = operands(x, y)
    return mul(x, ops.log(ops.where((x == 0) & (y <= 0), 1.0, y)))


def full(size: Shape, value: float, *, backend: Backend) -> Array:
    (number,) = operands(filled(backend, (), 0, INT32), value)[1:]
    type_ = FLOAT32 if isinstance(number, float) else INT32
    return ops.broadcast_to(filled(backend, (), number, type_), size)


def full_like(x: Array, value: float) -> Array:
    return full(x.shape, value, backend=backend_of(x))


def rand(size: Shape, *, backend: Backend) -> Array:
    return uniform(backend, tuple(size))


def randn(size: Shape, *, backend: Backend) -> Array:
    """Box and Muller's transform."""
    radius = ops.sqrt(abs(2 * ops.log(1 - rand(size, backend=backend))))
    return radius * ops.cos(pi * rand(size, backend=backend))


def rand_like(x: Array) -> Array:
    return rand(x.shape, backend=backend_of(x))


def randn_like(x: Array) -> Array:
    return randn(x.shape, backend=backend_of(x))
