"""Assignments to arrays and their slices. They record no gradient, so they refuse to lose one."""

import operator
from typing import Any

from .._array import Array
from .._dtypes import FLOAT32, INT32
from .._errors import Error
from .._maths import Formula, Function
from ._autograd import wants_gradient
from ._indexing import sliced
from ._launch import broadcast_shape, is_integer, operands, row_major_copy, run


def copy_into(target: Array, values: Any) -> None:
    if type(values) is type(target) is Array and values._memory is target._memory:
        return
    if (
        type(values) is type(target) is Array
        and (values.shape, values.dtype) == (target.shape, target.dtype)
        and values._compute._backend is target._compute._backend
        and values._contents is not target._contents
    ):
        target._compute._backend.copy(values._memory, target._memory)
        return
    if target.dtype not in (FLOAT32, INT32):
        raise TypeError(f"operations write float32 or int32, not {target.dtype}")
    source = operands(target, values)[1]
    if is_integer(target) and not is_integer(source):
        raise TypeError("cannot write floats to an array of int32")
    if isinstance(source, Array):
        if broadcast_shape(source.shape, target.shape) != target.shape:
            raise ValueError(f"cannot write shape {source.shape} to shape {target.shape}")
        if source._contents is target._contents:
            source = row_major_copy(source)
    run(Formula(Function.COPY, is_integer(source)), target, target.shape, source)


def _refuse_losing_gradients(*values: Any) -> None:
    if any(map(wants_gradient, values)):
        raise Error("an assignment in place passes no gradient on; do it under no_grad()")


def assign(x: Array, index: Any, values: Any) -> None:
    _refuse_losing_gradients(x, values if isinstance(values, Array) else operands(x, values)[1])
    copy_into(sliced(x, index), values)
    x._contents.changed()


def update(x: Array, operation: str, other: Any) -> Array:
    """`x += other` and its kin. A result that has a gradient is a new array, as for `x + other`."""
    if x._requires_grad:
        _refuse_losing_gradients(x)
    result: Array = getattr(operator, operation)(x, other)
    if result.requires_grad:
        return result
    assign(x, ..., result)
    return x
