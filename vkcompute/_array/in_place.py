"""Assignments to arrays and their views. As in torch, gradients pass through them.

A write gives the base of the views a new node, whose inputs are the old contents and the values.
"""

from collections.abc import Callable
from typing import Any, cast

from .._base.checks import real_array
from .._base.dtypes import INT32
from .._base.errors import Error
from .._base.interrupts import held
from .._base.tensor import UNALLOCATED, Layout, Shape, Tensor, broadcast_shape, strided
from .._engine.trace import local
from .array import (
    Array,
    Operators,
    Parameter,
    backend_of,
    refuse_repeats,
    storable,
    tensor_of,
    wrap,
)
from .autograd import (
    base_of,
    is_leaf,
    laid_out,
    preserve_saved,
    rewrite_history,
    stands_for_weights,
    wants_gradient,
)
from .indexing import (
    Index,
    checked_positions,
    front_first,
    gathered,
    on_axis,
    parsed,
    scatter,
    sliced,
)
from .modes import mode, refuse_in_static, tracks_gradients
from .operands import as_row_major, backend_for, filled, is_integer, operands, store
from .ranges import check_fits_int32
from .shapes import broadcast_to, reshape, transpose

_LEAF = (
    "a parameter, or an array with requires_grad, cannot be changed in place while gradients are "
    "tracked; use no_grad()"
)


def _write(
    x: Array, region: Layout, values: Any, indices: Array | None = None, axis: int = 0
) -> None:
    """To a region of x's storage or, with indices, to those positions along one of its axes."""
    base, target = base_of(x), tensor_of(x).at(region)
    storage, backend, whole = target.storage, backend_of(x), tensor_of(base).layout
    tracked = wants_gradient(x) or wants_gradient(values)
    refuse_repeats(target)
    if tracked:
        _check_trackable(base)

    def put(target: Tensor, values: Any, indices: Array | None = None) -> None:
        if indices is None:
            return store(target, values)
        if not isinstance(values, Array):
            values = filled(backend, (), values, target.layout.type)
        elif target.layout.type.is_integer:
            values = as_row_major(values, target.layout.type)
            check_fits_int32(tensor_of(values))
        scatter(target, values, indices, axis)

    def to_old_contents(g: Array, *indices: Array) -> Array:
        at = laid_out(g, whole, backend)
        put(at(region), 0.0, *indices)
        return wrap(at(whole))

    def to_values(g: Array, *indices: Array) -> Array:
        own = tensor_of(g)
        if own.layout[:3] == whole[:3]:
            own = own.at(strided(region.shape, region.strides, region.offset, own.layout.type))
        else:
            own = laid_out(g, whole, backend)(region)
        return gathered(wrap(own), indices[0], axis) if indices else wrap(own)

    def apart(given: Any) -> Any:
        shares = isinstance(given, Array) and tensor_of(given).storage is storage
        return wrap(backend.copy(tensor_of(given))) if shares else given

    with held:
        if tracked:
            preserve_saved(storage)
        if mode.checkpoint is not None:
            mode.checkpoint.note_write(target)
        try:
            put(target, apart(values), apart(indices))
        finally:  # It may be queued even so.
            storage.changed()
        if tracked:
            needed = [] if indices is None else [indices]
            replaces_all = indices is None and region.size == whole.size
            old = [] if replaces_all else [(base, to_old_contents, *needed)]
            rewrite_history(base, *old, (values, to_values, *needed))


def _check_trackable(base: Array) -> None:
    if is_leaf(base):
        raise Error(_LEAF)
    refuse_repeats(tensor_of(base))
    if local.trace is not None and tensor_of(base).storage.memory is not UNALLOCATED:
        refuse_in_static("give a gradient to an array from outside, without detach() or no_grad()")


def _data_of(x: Any, *values: Any) -> Any:
    if not isinstance(x, Parameter):
        return x
    if tracks_gradients() and any(
        isinstance(v, Operators) and cast(Any, v).requires_grad for v in (x, *values)
    ):
        raise Error(_LEAF)
    return x.data


def assign(self: Any, index: Any, values: Any) -> None:
    x = _data_of(self, values)
    if not isinstance(x, Array):
        x[index] = values
        return
    parts, tensor = parsed(index, x.ndim), tensor_of(x)
    region, is_array = sliced(tensor.layout, parts.items), isinstance(values, Array)
    if is_array and not tensor.layout.type.is_readable and values.dtype == x.dtype:
        backend_for([x, values])  # Any type can be copied.
    elif not isinstance(values, Operators) and tensor.layout.type.code > INT32.code:
        host = storable(real_array("the values", values), x.dtype)
        values = wrap(backend_of(x).upload(host, tensor.layout.type))
    else:
        values = operands(x, values)[1]
    if is_integer(x) and not is_integer(values):
        raise TypeError(f"cannot write floats to an array of {x.dtype}")
    if parts.positions is not None:
        return _assign_at_positions(x, region, parts, values)
    if isinstance(values, Array):
        _check_shape(values, region.shape)
        # `x[index] += y` ends by assigning the view that it has changed to itself.
        if base_of(values) is base_of(x) and tensor_of(values).layout == region:
            return None
    return _write(x, region, values)


def _check_shape(values: Array, shape: Shape) -> None:
    if broadcast_shape(values.shape, shape) != shape:
        raise ValueError(f"cannot write shape {values.shape} to shape {shape}")


def _assign_at_positions(x: Array, region: Layout, index: Index, values: Any) -> None:
    axis = index.axis
    indices = checked_positions(wrap(tensor_of(x).at(region)), index.positions, axis)
    before, after = region.shape[:axis], region.shape[axis + 1 :]
    if isinstance(values, Array):
        shape = (*before, *indices.shape, *after)
        order = front_first(index, indices.ndim, len(shape))
        _check_shape(values, given := tuple(shape[i] for i in order))
        values = transpose(broadcast_to(values, given), [*map(order.index, range(len(order)))])
        values = reshape(values, (*before, indices.size, *after))
    _write(x, region, values, on_axis(indices, axis, len(region.shape)), axis)


def update(x: Any, operation: Callable[[Any, Any], Any], other: Any, may_grow: bool = False) -> Any:
    """`x += other` and its kin.

    A result that does not fit x is an error, unless it has a gradient or `may_grow`. Then it is
    returned, as for `x + other`. So is one that would bring a gradient into a view of weights.
    """
    data = x.data if isinstance(x, Parameter) else x
    result = operation(data if data is x or not may_grow else x, other)
    if isinstance(result, Array) and (may_grow or (wants_gradient(result) and data is x)):
        is_same_kind = (result.dtype.kind == "i") == (data.dtype.kind in "biu")
        fits = result.shape == data.shape and is_same_kind
        if may_grow:
            is_weights = data is not x or is_leaf(base_of(x))
        else:
            is_weights = stands_for_weights(base_of(x)) and getattr(other, "requires_grad", False)
        if not fits or (is_weights and wants_gradient(result)):
            return result
    assign(x, ..., result)
    return x
