"""Assignments to arrays and their slices. They record no gradient, so they refuse to lose one."""

import operator
from typing import Any

from .._array import Array
from .._dtypes import FLOAT32, INT32
from .._errors import Error
from .._maths import Formula, Function
from .._parameter import Parameter
from .._tape import local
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
    if local.tracks_gradients and any(
        isinstance(v, Array | Parameter) and v.requires_grad for v in values
    ):
        raise Error("an assignment in place passes no gradient on; use detach() or no_grad()")


def _data_of(x: Any) -> Any:
    if not isinstance(x, Parameter):
        return x
    _refuse_losing_gradients(x)
    return x.data


def assign(x: Any, index: Any, values: Any) -> None:
    x = _data_of(x)
    if not isinstance(x, Array):
        x[index] = values
        return
    _refuse_losing_gradients(x, values)
    copy_into(sliced(x, index), values)
    x._contents.changed()


def update(x: Any, operation: str, other: Any) -> Any:
    """`x += other` and its kin. A result that has a gradient is a new array, as for `x + other`."""
    data = _data_of(x)
    result = getattr(operator, operation)(data, other)
    if wants_gradient(result) and data is x and not x._requires_grad and not _outlives_replays(x):
        return result
    assign(x, ..., result)
    return x


def update_if_it_fits(x: Any, result: Array) -> Any:
    """`x **= y` and `x @= y`. A result with a gradient, or another shape or type, is new."""
    data = x.data if isinstance(x, Parameter) else x
    if wants_gradient(result) or (result.shape, result.dtype) != (data.shape, data.dtype):
        return result
    assign(x, ..., result)
    return x


def _outlives_replays(x: Array) -> bool:
    """Such as a running total. A new array in its place would not add up from call to call."""
    tape = local.tape
    return not (
        tape is None or x._contents in tape.inputs or tape.capture.writes_to(x._strided.memory)
    )
