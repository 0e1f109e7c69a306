"""Broadcasting arithmetic and functions of one array, each beside its derivatives.

A `Function` has its number in shaders/include/functions.glsl, and its twin in NumPy.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from .._base.dtypes import BOOL, INT32, INT64, MASK, UINT8, named_type
from .._base.tensor import Bounds, empty
from .._engine.trace import local
from .._kernels.elementwise import ADD as ADD
from .._kernels.elementwise import Elementwise, Function
from .._kernels.value_check import ValueCheck
from .array import Array, Parameter, backend_of, tensor_of, wrap
from .autograd import record, unchanged
from .modes import mode
from .operands import (
    activation_type,
    apply,
    arrays,
    converted,
    float_type,
    is_integer,
    is_mask,
    operands,
    result_type,
    run,
    type_of,
)
from .ranges import check_fits_int32, check_values

SUBTRACT = Function(2, np.subtract)
MULTIPLY = Function(3, np.multiply)
NEGATIVE = Function(4, np.negative)
ABS = Function(5, np.abs)
MAXIMUM = Function(6, np.maximum)
MINIMUM = Function(7, np.minimum)
EQUAL = Function(8, np.equal)
NOT_EQUAL = Function(9, np.not_equal)
LESS = Function(10, np.less)
LESS_EQUAL = Function(11, np.less_equal)
WHERE = Function(12, np.where)
DIVIDE = Function(15, np.divide)
POWER = Function(16, np.power)
SIGN = Function(17, np.sign)
LOG = Function(19, np.log)
MULTIPLY_ADD = Function(33, lambda a, b, c: a * b + c)
DIFFERENCE_TIMES = Function(34, lambda a, b, c: (a - b) * c)
SQUARED_DIFFERENCE = Function(35, lambda a, b: np.square(a - b))
BITWISE_AND = Function(41, np.bitwise_and)
BITWISE_OR = Function(42, np.bitwise_or)
FLOOR = Function(47, np.floor)
ROUND = Function(48, np.rint)
FLOOR_DIVIDE = Function(60, np.floor_divide)


_OVERFLOW = (
    "a result is beyond the range of int32, in which operations on integers work; use "
    "astype(np.float32)"
)


def check_no_overflow(result: Array, in_floats: Array) -> None:
    """Compares integers with the same result in floats. One that has wrapped is off by 2³²."""
    error = apply(SQUARED_DIFFERENCE, in_floats, result)
    overflowed = apply(LESS, 2.0**62, error, over=range(error.ndim), type_=INT32)
    check_values(tensor_of(overflowed), ValueCheck(0, 0, ValueError, _OVERFLOW))


def arithmetic(function: Function, *inputs: Any, over: Sequence[int] = ()) -> Array:
    """In integers, if all the inputs are. Where one is int64, the result must not wrap around."""
    integers = is_integer(inputs[0]) and all(map(is_integer, inputs))
    type_ = float_type(*inputs) if mode.autocast and not (integers or over) else None
    result = apply(function, *inputs, over=over, integers=integers, type_=type_)
    is_wide = integers and INT64 in map(type_of, inputs)
    if is_wide and result.size and not _stays_small(function, inputs, over):
        check_no_overflow(result, apply(function, *inputs, over=over))
    return result


def _stays_small(function: Function, inputs: Sequence[Any], over: Sequence[int]) -> bool:
    """Whether the bounds that the host knows prove it. A replay may find other values."""
    sizes = []
    for x in inputs:
        bounds = tensor_of(x).storage.bounds if isinstance(x, Array) else Bounds(x, x, x)
        if bounds is None or local.trace is not None:
            return False
        sizes.append(max(-bounds.lowest, bounds.highest))
    terms = prod(inputs[0].shape[axis] for axis in over)
    return terms * (prod(sizes) if function is MULTIPLY else sum(sizes)) < 2**31


def _picked(function: Function, *inputs: Any, among: Sequence[Any]) -> Array:
    """For a function whose result has the type of the inputs that it picks `among`."""
    type_ = result_type(*among)
    return apply(function, *inputs, integers=type_.is_integer, type_=type_)


def add_into(total: Array, term: Array) -> Array:
    """Adds in place, with no history and no check."""
    run(Elementwise(ADD), tensor_of(total), total, term)
    return total


def times(x: Any) -> Callable[[Array, Any], Array]:
    """The pull-back to x, which was multiplied by a factor."""
    return partial(apply, MULTIPLY, type_=activation_type(x))


def add(a: Any, b: Any) -> Array:
    a, b = operands(a, b)
    return record(arithmetic(ADD, a, b), (a, unchanged), (b, unchanged))


def subtract(a: Any, b: Any) -> Array:
    a, b = operands(a, b)
    return record(arithmetic(SUBTRACT, a, b), (a, unchanged), (b, negative))


def multiply(a: Any, b: Any) -> Array:
    a, b = operands(a, b)
    if is_mask(a) and is_mask(b):
        return bitwise_and(a, b)
    return record(arithmetic(MULTIPLY, a, b), (a, times(a), b), (b, times(b), a))


def divide(a: Any, b: Any) -> Array:
    a, b = operands(a, b)
    y = apply(DIVIDE, a, b, type_=float_type(a, b))
    return record(y, (a, divide, b), (b, lambda g, y, b: -g * y / b, y, b))


def power(base: Any, exponent: Any) -> Array:
    a, b = operands(base, exponent)
    if not isinstance(b, Array) and b == 2:
        return record(apply(MULTIPLY, a, a), (a, lambda g, a: 2 * a * g, a))
    y = apply(POWER, a, b)

    def by_base(g: Array, a: Array, b: Any) -> Array:
        return where(b == 0, 0, g * b * a ** (b - 1))

    def by_exponent(g: Array, a: Any, y: Array) -> Array:
        return g * y * (apply(LOG, where(a == 0, 1, a)) if isinstance(a, Array) else _log_of(a))

    return record(y, (a, by_base, a, b), (b, by_exponent, a, y))


def _log_of(number: float) -> float:
    return float(np.log(number)) if number > 0 else 0.0 if number == 0 else np.nan


def negative(x: Any) -> Array:
    (x,) = arrays(x)
    return record(arithmetic(NEGATIVE, x), (x, negative))


def absolute(x: Any) -> Array:
    (x,) = arrays(x)
    return record(arithmetic(ABS, x), (x, lambda g, x: g * apply(SIGN, x), x))


def _if_larger(gradient: Array, a: Any, b: Any) -> Array:
    """As in torch, a tie shares the gradient."""
    return gradient * (0.5 * (less(b, a) + less_equal(b, a)))


def maximum(a: Any, b: Any) -> Array:
    a, b = operands(a, b)
    y = _picked(MAXIMUM, a, b, among=(a, b))
    return record(y, (a, _if_larger, a, b), (b, _if_larger, b, a))


def minimum(a: Any, b: Any) -> Array:
    a, b = operands(a, b)
    y = _picked(MINIMUM, a, b, among=(a, b))
    return record(y, (a, _if_larger, b, a), (b, _if_larger, a, b))


def where(condition: Any, a: Any, b: Any) -> Array:
    """`a` where the condition is not 0, and `b` elsewhere."""
    condition, a, b = operands(condition, a, b)
    if is_integer(a) and is_integer(b) and type_of(condition).code not in (INT32.code, BOOL.code):
        condition = condition != 0
    return record(
        _picked(WHERE, condition, a, b, among=(a, b)),
        (a, lambda g, condition: where(condition, g, 0), condition),
        (b, lambda g, condition: where(condition, 0, g), condition),
    )


def clip(x: Any, min: Any = None, max: Any = None) -> Array:
    """x, but at least `min` and at most `max`. The gradient passes where x is within them."""
    (y,) = arrays(x)
    if min is None and max is None:
        raise ValueError("clip needs a min, a max or both")
    y = y if min is None else where(y < min, min, y)
    return y if max is None else where(y > max, max, y)


def _comparison(function: Function, a: Any, b: Any) -> Array:
    a, b = operands(a, b)
    integers = is_integer(a) and is_integer(b)
    if isinstance(a, Array) and isinstance(b, Array):
        return apply(function, a, b, integers=integers, type_=MASK)
    # An int64 saturates, which changes no comparison with a smaller number.
    array = a if isinstance(a, Array) else b
    target = empty(backend_of(array), array.shape, MASK)
    if integers and abs(b if array is a else a) >= 2**31 - 1:
        check_fits_int32(tensor_of(array))
    run(Elementwise(function, integers), target, a, b)
    return wrap(target)


def less(a: Any, b: Any) -> Array:
    return _comparison(LESS, a, b)


def less_equal(a: Any, b: Any) -> Array:
    return _comparison(LESS_EQUAL, a, b)


def compare(a: Any, b: Any, function: Function) -> Any:
    if isinstance(a, Parameter) and isinstance(b, Parameter):
        return NotImplemented  # They compare by identity, so that `p in parameters` works.
    if not (isinstance(b, int | float | list | tuple) or hasattr(b, "__array__")):
        return NotImplemented
    return _comparison(function, a, b)


def _integer_operands(*values: Any) -> list[Any]:
    given = operands(*values)
    if not all(map(is_integer, given)):
        raise TypeError("&, | and ~ take comparisons or integers, not floats")
    return given


def bitwise_and(a: Any, b: Any) -> Array:
    given = _integer_operands(a, b)
    return _picked(BITWISE_AND, *given, among=given)


def bitwise_or(a: Any, b: Any) -> Array:
    given = _integer_operands(a, b)
    return _picked(BITWISE_OR, *given, among=given)


def invert(x: Any) -> Array:
    """The opposite of a comparison, or else each bit of an integer."""
    (x,) = _integer_operands(x)
    if is_mask(x):
        return _comparison(EQUAL, x, 0)
    return subtract(255 if type_of(x) is UINT8 else -1, x)


def astype(self: Any, dtype: Any) -> Array:
    """A row-major copy as float32, float16, bfloat16 or int32, or in the type that it has."""
    (x,), type_ = arrays(self), named_type(dtype)
    if type_.code > INT32.code and type_.dtype != x.dtype:
        raise TypeError(f"astype gives float32, float16, bfloat16 or int32, not {type_}")
    result = converted(x, type_)
    return result if type_.is_integer else record(result, (x, unchanged))
