"""Broadcasting arithmetic and functions of one array, each beside its derivatives."""

from typing import Any

import numpy as np

from .._array import Array
from .._checks import choice
from .._dtypes import FLOAT32, INT32
from .._maths import Function as F
from .._operators import Operators
from .._parameter import Parameter
from ._autograd import record, unchanged
from ._launch import apply, arrays, is_integer, operands, row_major_copy


def _exact(function: F, *inputs: Any, **options: Any) -> Array:
    """In integers, if all the inputs are."""
    return apply(function, *inputs, integers=all(map(is_integer, inputs)), **options)


def _times(gradient: Array, factor: Any) -> Array:
    return apply(F.MULTIPLY, gradient, factor)


def add(a: Any, b: Any) -> Array:
    a, b = operands(a, b)
    return record(_exact(F.ADD, a, b), (a, unchanged), (b, unchanged))


def subtract(a: Any, b: Any) -> Array:
    a, b = operands(a, b)
    return record(_exact(F.SUBTRACT, a, b), (a, unchanged), (b, negative))


def multiply(a: Any, b: Any) -> Array:
    a, b = operands(a, b)
    y = _exact(F.MULTIPLY, a, b)
    y._contents.is_mask = all(isinstance(x, Array) and x._contents.is_mask for x in (a, b))
    return record(y, (a, _times, b), (b, _times, a))


def divide(a: Any, b: Any) -> Array:
    a, b = operands(a, b)
    y = apply(F.DIVIDE, a, b)
    return record(y, (a, divide, b), (b, lambda g, y, b: -g * y / b, y, b))


def power(base: Any, exponent: Any) -> Array:
    a, b = operands(base, exponent)
    if not isinstance(b, Array) and b == 2:
        return record(apply(F.MULTIPLY, a, a), (a, lambda g, a: 2 * a * g, a))
    y = apply(F.POWER, a, b)

    def by_base(g: Array, a: Array, b: Any) -> Array:
        return where(b == 0, 0, g * b * a ** (b - 1))

    def by_exponent(g: Array, a: Any, y: Array) -> Array:
        return g * y * (log(where(a == 0, 1, a)) if isinstance(a, Array) else _log_of(a))

    return record(y, (a, by_base, a, b), (b, by_exponent, a, y))


def _log_of(number: float) -> float:
    return float(np.log(number)) if number > 0 else 0.0 if number == 0 else np.nan


def negative(x: Any) -> Array:
    (x,) = arrays(x)
    return record(_exact(F.NEGATIVE, x), (x, negative))


def absolute(x: Any) -> Array:
    (x,) = arrays(x)
    return record(_exact(F.ABS, x), (x, lambda g, x: g * apply(F.SIGN, x), x))


def _if_larger(gradient: Array, a: Any, b: Any) -> Array:
    """As in torch, a tie shares the gradient."""
    return gradient * (0.5 * (less(b, a) + less_equal(b, a)))


def maximum(a: Any, b: Any) -> Array:
    a, b = operands(a, b)
    return record(_exact(F.MAXIMUM, a, b), (a, _if_larger, a, b), (b, _if_larger, b, a))


def minimum(a: Any, b: Any) -> Array:
    a, b = operands(a, b)
    return record(_exact(F.MINIMUM, a, b), (a, _if_larger, b, a), (b, _if_larger, a, b))


def where(condition: Any, a: Any, b: Any) -> Array:
    """`a` where the condition is not 0, and `b` elsewhere."""
    condition, a, b = operands(condition, a, b)
    if not is_integer(condition) and is_integer(a) and is_integer(b):
        condition = condition != 0
    return record(
        _exact(F.WHERE, condition, a, b),
        (a, lambda g, condition: where(condition, g, 0), condition),
        (b, lambda g, condition: where(condition, 0, g), condition),
    )


def _comparison(function: F, a: Any, b: Any) -> Array:
    result = _exact(function, *operands(a, b), dtype=INT32)
    result._contents.is_mask = True
    return result


def less(a: Any, b: Any) -> Array:
    return _comparison(F.LESS, a, b)


def less_equal(a: Any, b: Any) -> Array:
    return _comparison(F.LESS_EQUAL, a, b)


def compare(a: Any, b: Any, equal: bool) -> Any:
    if isinstance(a, Parameter) and isinstance(b, Parameter):
        return NotImplemented  # They compare by identity, so that `p in parameters` works.
    if not isinstance(b, Operators | np.ndarray | np.generic | int | float | list | tuple):
        return NotImplemented
    return _comparison(F.EQUAL if equal else F.NOT_EQUAL, a, b)


def astype(x: Any, dtype: Any) -> Array:
    if np.dtype(dtype) not in (FLOAT32, INT32):
        raise TypeError(f"operations give float32 or int32, not {np.dtype(dtype)}")
    (x,) = arrays(x)
    result = row_major_copy(x, np.dtype(dtype))
    return record(result, (x, unchanged)) if result.dtype == FLOAT32 else result


def exp(x: Any) -> Array:
    (x,) = arrays(x)
    return record(y := apply(F.EXP, x), (x, _times, y))


def log(x: Any) -> Array:
    (x,) = arrays(x)
    return record(apply(F.LOG, x), (x, divide, x))


def sqrt(x: Any) -> Array:
    (x,) = arrays(x)
    return record(y := apply(F.SQRT, x), (x, lambda g, y: apply(F.DIVIDE, g, y, scale=0.5), y))


def sin(x: Any) -> Array:
    (x,) = arrays(x)
    return record(apply(F.SIN, x), (x, lambda g, x: g * cos(x), x))


def cos(x: Any) -> Array:
    (x,) = arrays(x)
    return record(apply(F.COS, x), (x, lambda g, x: apply(F.MULTIPLY, g, sin(x), scale=-1), x))


def _activation(x: Any, function: F, gradient: F, from_input: bool = False) -> Array:
    (x,) = arrays(x)
    y = apply(function, x)
    return record(y, (x, lambda g, saved: apply(gradient, g, saved), x if from_input else y))


def tanh(x: Any) -> Array:
    return _activation(x, F.TANH, F.TANH_GRADIENT)


def sigmoid(x: Any) -> Array:
    return _activation(x, F.SIGMOID, F.SIGMOID_GRADIENT)


def relu(x: Any) -> Array:
    return _activation(x, F.RELU, F.RELU_GRADIENT)


def gelu(x: Any, approximate: str = "none") -> Array:
    """x times the normal distribution's integral up to x, or with "tanh" GPT-2's form of that."""
    if choice("approximate", approximate, ("none", "tanh")) == "tanh":
        return _activation(x, F.GELU_TANH, F.GELU_TANH_GRADIENT, from_input=True)
    return _activation(x, F.GELU, F.GELU_GRADIENT, from_input=True)
