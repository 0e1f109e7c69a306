"""From what callers pass to arrays on one device, and from those to the backend's formulas.

Nothing here records gradients.
"""

from collections.abc import Sequence
from functools import cache
from math import nan
from typing import Any, NamedTuple

import numpy as np

from .._array import Array
from .._backend import Shape
from .._compute import Compute, named_compute
from .._contents import extremes_of
from .._dtypes import FLOAT32, INT32, DType, operand_values
from .._maths import INPUT_TYPES, Formula, Function, Input, Reduction, Strided
from .._parameter import Parameter
from .._tape import local, tape_for, watch
from ._view import alias, broadcast_strides


class Positions(NamedTuple):
    """An operand with no memory. Each element is the sum of its indices times these strides."""

    shape: Shape
    strides: Shape


Operand = Array | Positions | int | float


@cache
def _is_readable(dtype: DType) -> bool:
    return dtype.name in INPUT_TYPES


def compute_of(values: Sequence[Any]) -> Compute:
    """That of the device arrays among them, which must agree."""
    first = None
    for value in values:
        array = value.data if isinstance(value, Parameter) else value
        if isinstance(array, Array):
            if first is None:
                first = array
            elif array._compute._backend is not first._compute._backend:
                raise ValueError(f"{first} and {array} are on different devices")
    if first is not None:
        tape_for(first._compute._backend)
        return first._compute
    return Compute._on(local.tape.backend) if local.tape else named_compute(None)


def as_array(compute: Compute, value: Any) -> Array:
    if isinstance(value, Parameter):
        watch(value, "requires_grad")
        if local.tape is not None and not isinstance(value.data, Array):
            raise TypeError("a captured function needs its parameters on the device, not in NumPy")
        array = alias(as_array(compute, value.data))
        array._node = value if value.requires_grad else None
        return array
    if not isinstance(value, Array):
        host = operand_values(value)
        array = Array(compute, compute._backend.upload(host))
        array._contents.extremes = extremes_of(host)
        return array
    if not _is_readable(value.dtype):
        raise TypeError(f"operations cannot read an array of {value.dtype}; use float32 or int32")
    if local.tape is not None and not local.tape.capture.writes_to(value._strided.memory):
        watch(value, "_memory" if type(value) is Array else "_strided", "_requires_grad")
    return value


def arrays(*values: Any) -> list[Array]:
    compute = compute_of(values)
    return [as_array(compute, value) for value in values]


def operands(*values: Any) -> list[Any]:
    """Like `arrays`, but numbers stay numbers, as long as there is one array."""
    compute = compute_of(values)
    are_numbers = [isinstance(value, int | float | np.number | np.bool_) for value in values]
    are_numbers[0] &= not all(are_numbers)
    placed = [v if n else as_array(compute, v) for v, n in zip(values, are_numbers, strict=True)]
    floats = any(isinstance(x, Array) and not is_integer(x) for x in placed)
    return [
        x if isinstance(x, Array) else float(x) if floats else operand_values(x).item()
        for x in placed
    ]


def is_integer(operand: Operand) -> bool:
    if isinstance(operand, Array):
        return operand.dtype.kind in "biu"
    return not isinstance(operand, float)


def broadcast_shape(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def empty(compute: Compute, shape: Shape, dtype: DType = FLOAT32) -> Array:
    return Array(compute, compute._backend.empty(shape, dtype))


def zeros(compute: Compute, shape: Shape) -> Array:
    return Array(compute, compute._backend.zeros([(shape, FLOAT32)])[0])


def _input(operand: Operand, shape: Shape) -> Input:
    if isinstance(operand, Array):
        return broadcast_strides(operand, shape)
    return Strided(None, 0, operand.strides) if isinstance(operand, Positions) else operand


def run(formula: Formula, target: Array, shape: Shape, *inputs: Operand) -> Array:
    """Reduces over the axes of `shape` along which the target has a length of 1."""
    if target.size:
        if 0 in shape:  # A sum of nothing.
            nothing = 0 if abs(formula.scale) < float("inf") else nan
            return run(Formula(Function.COPY, formula.integers), target, target.shape, nothing)
        target._compute._backend.maths.apply(
            formula, shape, broadcast_strides(target, shape), *(_input(x, shape) for x in inputs)
        )
    return target


def apply(
    function: Function,
    *inputs: Operand,
    compute: Compute | None = None,
    over: Sequence[int] = (),
    reduction: Reduction = Reduction.SUM,
    integers: bool = False,
    dtype: DType | None = None,
    scale: float = 1.0,
) -> Array:
    """The function of the broadcast inputs. The axes that it is reduced over keep a length of 1."""
    shape = broadcast_shape(*(x.shape for x in inputs if isinstance(x, Array | Positions)))
    compute = compute or next(x._compute for x in inputs if isinstance(x, Array))
    kept = tuple(1 if axis in over else n for axis, n in enumerate(shape)) if over else shape
    target = empty(compute, kept, (INT32 if integers else FLOAT32) if dtype is None else dtype)
    return run(Formula(function, integers, reduction, scale), target, shape, *inputs)


def row_major_copy(array: Array, dtype: DType | None = None) -> Array:
    integers = is_integer(array)
    result = apply(Function.COPY, array, integers=integers, dtype=dtype)
    if integers and result.dtype == INT32:
        own, contents = result._contents, array._contents
        own.is_mask = contents.is_mask
        if local.tape is None:
            own.extremes = contents.extremes
        else:
            own.origin = array, contents.version
    return result


def as_row_major(array: Array, dtype: DType) -> Array:
    return array if type(array) is Array and array.dtype == dtype else row_major_copy(array, dtype)
