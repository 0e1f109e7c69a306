"""torch's elementwise operations, with its arguments, where they differ from ours.

They need no derivatives, which torch has. A function here may return any type, and `as_type` then
gives its result the one that torch would.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from ... import ops
from ..._array import arithmetic
from ..._array.array import Array, backend_of, tensor_of
from ..._array.operands import apply, as_floats, converted, filled, is_integer, is_mask, operands
from ..._array.ranges import check_values
from ..._base.dtypes import FLOAT16, FLOAT32, INT32, named_type, operand_values
from ..._base.errors import Error
from ..._base.tensor import Shape
from ..._engine.backend import Backend
from ..._kernels.elementwise import Function
from ..._kernels.value_check import ValueCheck

NARROW_FLOATS = {torch.float16: FLOAT16, torch.bfloat16: named_type("bfloat16")}


def as_type(x: Array, dtype: torch.dtype, rounds: bool = False) -> Array:
    """Floats of any width unless it `rounds`, masks, or integers that wrap around if narrow."""
    if dtype.is_floating_point:
        type_ = NARROW_FLOATS.get(dtype, FLOAT32)
        return converted(x, type_) if rounds and x.dtype != type_.dtype else as_floats(x)
    if dtype == torch.bool:
        return x if is_mask(x) else x != 0
    if not is_integer(x):
        check(~(abs(x) >= 2.0**31), "a float is beyond the range of int32, in which integers work")
    x = converted(x, INT32) if is_mask(x) or not is_integer(x) else x
    if dtype.itemsize > 2:
        return x
    limits = torch.iinfo(dtype)
    return ((x - limits.min) & (limits.max - limits.min)) + limits.min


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


def times(x: Any, factor: float) -> Any:
    return x if factor == 1 else mul(x, factor) if isinstance(x, Array) else x * factor


def add(a: Any, b: Any, alpha: float = 1) -> Array:
    return _checked(arithmetic.ADD, arithmetic.add, a, times(b, alpha))


def sub(a: Any, b: Any, alpha: float = 1) -> Array:
    return _checked(arithmetic.SUBTRACT, arithmetic.subtract, a, times(b, alpha))


def pow(base: Any, exponent: Any) -> Any:
    a, b = operands(base, exponent)
    if not (is_integer(a) and is_integer(b)):  # NumPy takes long for GELU's cube.
        return a * a * a if isinstance(b, float) and b == 3 else arithmetic.power(a, b)
    if isinstance(b, Array) or b < 0:
        raise Error("on the device, an integer's power must be a plain natural number")
    return reduce(mul, [a] * min(b, 32 + b % 2), full_like(a, 1))  # Beyond that, only 1 stays.


def floor(x: Array) -> Array:
    return x if is_integer(x) else apply(arithmetic.FLOOR, x)


def round(x: Array, decimals: int = 0) -> Array:
    if decimals:
        return round(x * 10.0**decimals) / 10.0**decimals
    return x if is_integer(x) else apply(arithmetic.ROUND, x)


def sign(x: Array) -> Array:
    return (x > 0) - (x < 0) if is_integer(x) else apply(arithmetic.SIGN, x)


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


def remainder(rounding: str, a: Any, b: Any) -> Array:
    return arithmetic.subtract(a, div(a, b, rounding) * b)


def shift(operation: Any, x: Array, n: Any) -> Any:
    return operation(x, ops.take([2**i for i in range(31)], n) if isinstance(n, Array) else 2**n)


def full(backend: Backend, size: Shape, value: Any = 0) -> Array:
    if not isinstance(value, Array):
        number, type_ = operand_values(value)
        value = filled(backend, (), number.item(), type_)
    return ops.broadcast_to(value, size)


def full_like(x: Array, value: Any) -> Array:
    return full(backend_of(x), x.shape, value)
