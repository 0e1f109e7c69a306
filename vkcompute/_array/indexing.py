"""Reading by index: slices, which are views, and arrays of positions along one axis."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base.dtypes import FLOAT32, INT32
from .._base.tensor import Layout, Tensor, broadcast_shape, broadcasts_to, empty, strided
from .._kernels.index import Gather, Scatter
from .arithmetic import add_into
from .array import Array, Operators, backend_of, tensor_of, wrap
from .autograd import InPlace, record, view
from .modes import mode
from .operands import activation_type, arrays, converted, filled, is_integer, is_mask, result_type
from .ranges import check_fits_int32, check_indices, lasting_bounds
from .shapes import axes_of_array, broadcast_to, reshape, transpose

_INDEX_ARRAYS = (Array, np.ndarray, list)


class Index(NamedTuple):
    """An index in two steps: a view, and perhaps an array of positions along one of its axes."""

    items: tuple[Any, ...]  # integers, slices and None, for every axis
    positions: Any = None
    axis: int = 0
    to_front: bool = False  # As in NumPy, where a slice parts the array from an integer.


def parsed(index: Any, rank: int) -> Index:
    items = list(index) if isinstance(index, tuple) else [index]
    plain = [item is None or item is ... or isinstance(item, slice) for item in items]
    picks = [i for i, is_plain in enumerate(plain) if not is_plain]
    ellipses = [i for i, item in enumerate(items) if item is ...]
    missing = rank - sum(item is not None for item in items) + len(ellipses)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"an index of {len(items)} items does not fit an array of {rank} axes")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * missing
    given = [i for i, item in enumerate(items) if isinstance(item, _INDEX_ARRAYS)]
    if not given:
        return Index(tuple(items))
    if len(given) > 1:
        raise TypeError("an index takes one array; for several, see ops.take_along_axis")
    positions, items[given[0]] = items[given[0]], slice(None)
    axis = sum(item is None or isinstance(item, slice) for item in items[: given[0]])
    return Index(tuple(items), positions, axis, any(plain[picks[0] : picks[-1]]))


def sliced(layout: Layout, items: Sequence[Any]) -> Layout:
    offset, shape, strides = layout.offset, [], []
    axes = zip(layout.shape, layout.strides, strict=True)
    for item in items:
        length, stride = (1, 0) if item is None else next(axes)
        if item is None or isinstance(item, slice):
            part = range(length)[item or slice(None)]
            if part.step < 0:
                raise ValueError("a slice of a device array cannot step backwards")
            offset += part.start * stride
            shape.append(len(part))
            strides.append(part.step * stride)
        elif not isinstance(item, int | np.integer) or isinstance(item, bool):
            raise TypeError(
                f"cannot index with {type(item).__name__}; use integers, slices, None, ... and "
                "at most one array of integers"
            )
        elif -length <= item < length:
            offset += operator.index(item) % length * stride
        else:
            raise IndexError(f"index {item} is out of range for an axis of length {length}")
    return strided(tuple(shape), tuple(strides), offset, layout.type)


def slice_of(x: Array, items: Sequence[Any]) -> Array:
    def pull_back(g: Array) -> InPlace:
        return InPlace(lambda total: add_into(slice_of(total, items), g))

    if mode.checkpoint is not None:
        mode.checkpoint.note_host_values(items)
    return record(view(x, sliced(tensor_of(x).layout, items)), (x, pull_back))


def along(x: Array, axis: int, part: slice) -> Array:
    return slice_of(x, [part if i == axis else slice(None) for i in range(x.ndim)])


def checked_positions(table: Array, positions: Any, axis: int) -> Array:
    if isinstance(positions, list) and not np.size(positions):
        positions = np.array(positions, np.int32)
    indices = arrays(table, positions)[1]
    if is_mask(indices):
        raise TypeError("a mask cannot be an index; multiply by it, or use ops.where")
    check_indices(tensor_of(indices), table.shape[axis], "index" if axis else "row")
    return indices


def on_axis(indices: Array, axis: int, rank: int) -> Array:
    """Flat, and ready to broadcast along the table's other axes."""
    return reshape(indices, [indices.size if i == axis else 1 for i in range(rank)])


def gathered(table: Array, indices: Array, axis: int, unique: bool = False) -> Array:
    """Of checked indices that have the table's rank. `unique` says that no line repeats one."""
    source, backend = tensor_of(table), backend_of(table)
    shape = tuple(indices.shape[i] if i == axis else n for i, n in enumerate(table.shape))
    type_ = result_type(table) if is_integer(table) else activation_type(table)
    result = empty(backend, shape, type_)
    check_fits_int32(source)
    if result.size:
        backend.launch(Gather(axis), [result], [source, tensor_of(indices)])
        result.storage.bounds = lasting_bounds(source)

    def pull_back(g: Array, indices: Array) -> InPlace:
        return InPlace(lambda total: scatter(tensor_of(total), g, indices, axis, True, unique))

    return record(wrap(result), (table, pull_back, indices))


def scatter(
    table: Tensor,
    values: Array,
    indices: Array,
    axis: int,
    adds: bool = False,
    unique: bool = False,
) -> None:
    if table.size and indices.size:
        inputs = [tensor_of(values), tensor_of(indices)]
        table.storage.backend.launch(Scatter(axis, adds, unique), [table], inputs)


def scattered(x: Array, indices: Array, values: Array, axis: int, adds: bool) -> Array:
    """A copy of x, with the values put or added at checked indices that have x's rank."""
    sums = INT32 if is_integer(x) and is_integer(values) else FLOAT32
    result = converted(x, sums if adds else result_type(x))
    check_fits_int32(tensor_of(values))
    scatter(tensor_of(result), values, indices, axis, adds)
    tensor_of(result).storage.changed()

    def to_x(g: Array, indices: Array) -> Array:
        return g if adds else scattered(g, indices, filled(backend_of(g), (), 0.0), axis, False)

    def to_values(g: Array, indices: Array) -> Array:
        return gathered(g, indices, axis)

    return record(result, (x, to_x, indices), (values, to_values, indices))


def scatter_add(x: Any, indices: Any, values: Any, axis: int) -> Array:
    """x with each value added where `take_along_axis` would take it from, in a fixed order.

    The indices have x's rank. They and the values are broadcast along its other axes.
    """
    x, indices, values = arrays(x, indices, values)
    if not x.ndim or indices.ndim != x.ndim:
        raise ValueError(
            f"indices of shape {indices.shape} need as many axes as x, of shape {x.shape}"
        )
    (axis,) = axes_of_array(x, [axis])
    shape = (*x.shape[:axis], indices.shape[axis], *x.shape[axis + 1 :])
    if not (broadcasts_to(indices.shape, shape) and broadcasts_to(values.shape, shape)):
        raise ValueError(
            f"indices of shape {indices.shape} and values of shape {values.shape} do not fit "
            f"{x.shape} along axis {axis}"
        )
    return scattered(x, checked_positions(x, indices, axis), values, axis, adds=True)


def take(table: Any, indices: Any, axis: int = 0) -> Array:
    """The table's rows, or its slices along another axis, at indices that are not negative."""
    table = (arrays(table, indices) if isinstance(indices, Operators) else arrays(table))[0]
    if not table.ndim:
        raise ValueError("a single number has no rows to take")
    (axis,) = axes_of_array(table, [axis])
    indices = checked_positions(table, indices, axis)
    result = gathered(table, on_axis(indices, axis, table.ndim), axis)
    return reshape(result, (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]))


def take_along_axis(x: Any, indices: Any, axis: int = -1) -> Array:
    """From each line of x along the axis, the elements at that line's own indices."""
    x, indices = arrays(x, indices)
    (axis,) = axes_of_array(x, [axis])
    if indices.ndim != x.ndim:
        raise ValueError(
            f"indices of shape {indices.shape} need as many axes as x, of shape {x.shape}"
        )
    others = broadcast_shape(*((*s[:axis], 1, *s[axis + 1 :]) for s in (x.shape, indices.shape)))
    table = broadcast_to(x, (*others[:axis], x.shape[axis], *others[axis + 1 :]))
    return gathered(table, checked_positions(x, indices, axis), axis)


def front_first(index: Index, count: int, rank: int) -> list[int]:
    """The order in which the axes of a `take` come out. `count` of them are the positions'."""
    front = range(index.axis, index.axis + count) if index.to_front else ()
    return [*front, *(axis for axis in range(rank) if axis not in front)]


def item_at(self: Any, index: Any) -> Array:
    """Integers, slices, None and `...` give a view. An array of integers gives a copy."""
    parts = parsed(index, len(self.shape))
    placed = arrays(self, parts.positions) if isinstance(parts.positions, Array) else arrays(self)
    x = slice_of(placed[0], parts.items)
    if parts.positions is None:
        return x
    result = take(x, parts.positions, parts.axis)
    if parts.to_front:
        return transpose(result, front_first(parts, result.ndim - x.ndim + 1, result.ndim))
    return result
