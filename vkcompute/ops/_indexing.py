"""Slices, which are views, and the gathering of rows."""

import operator
from typing import Any

import numpy as np

from .._array import Array
from .._dtypes import FLOAT32, INT32
from .._maths import Formula, Function
from .._tape import local
from ._autograd import record
from ._launch import arrays, as_row_major, empty, is_integer, run, zeros
from ._ranges import checked_indices
from ._shapes import reshape
from ._view import view


def take(table: Any, indices: Any) -> Array:
    """The rows of the table at these indices, which may have any shape. None may be negative."""
    table, indices = arrays(table, indices)
    if not table.ndim:
        raise ValueError("a single number has no rows to take")
    compute, shape, dtype = table._compute, table.shape, INT32 if is_integer(table) else FLOAT32
    flat = reshape(checked_indices(indices, shape[0], "row"), indices.size)
    rows, maths = empty(compute, (flat.size, *shape[1:]), dtype), compute._backend.maths
    if rows.size and table.size:
        source = as_row_major(table, dtype)
        maths.gather(rows._memory, source._memory, flat._memory)
        if dtype == INT32:
            rows._contents.extremes = None if local.tape else table._contents.extremes

    def added_to_rows(g: Array, flat: Array) -> Array:
        sums, g = zeros(compute, shape), as_row_major(g, FLOAT32)
        if g.size and sums.size:
            maths.scatter_add(sums._memory, g._memory, flat._memory)
        return sums

    return reshape(record(rows, (table, added_to_rows, flat)), (*indices.shape, *shape[1:]))


def _with_all_axes(index: Any, rank: int) -> list[Any]:
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [i for i, item in enumerate(items) if item is ...]
    missing = rank - sum(item is not None for item in items) + len(ellipses)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"the index {index!r} does not fit an array of {rank} axes")
    at = ellipses[0] if ellipses else len(items)
    return items[:at] + [slice(None)] * missing + items[at + 1 :]


def sliced(x: Array, index: Any) -> Array:
    """It records no gradient."""
    _, offset, old_strides = x._strided
    axes, new_axes = zip(x.shape, old_strides, strict=True), []
    for item in _with_all_axes(index, x.ndim):
        length, stride = (1, 0) if item is None else next(axes)
        if item is None or isinstance(item, slice):
            part = range(length)[item or slice(None)]
            if part.step < 0:
                raise ValueError("a slice of a device array cannot step backwards")
            offset += part.start * stride
            new_axes.append((len(part), part.step * stride if len(part) > 1 else 0))
        elif not isinstance(item, int | np.integer) or isinstance(item, bool):
            raise TypeError(
                f"cannot index with {type(item).__name__} here; use integers, slices, None and "
                "..., or one array of rows by itself to read them"
            )
        elif -length <= item < length:
            offset += operator.index(item) % length * stride
        else:
            raise IndexError(f"index {item} is out of range for an axis of length {length}")
    return view(x, tuple(n for n, _ in new_axes), offset, tuple(s for _, s in new_axes))


def item_at(x: Any, index: Any) -> Array:
    if isinstance(index, Array | np.ndarray | list):
        if index._contents.is_mask if isinstance(index, Array) else np.asarray(index).dtype == bool:
            raise TypeError("a mask cannot be an index; multiply by it, or use ops.where")
        return take(x, index)
    (x,) = arrays(x)
    shape = x.shape

    def among_zeros(g: Array) -> Array:
        whole = zeros(g._compute, shape)
        run(Formula(Function.COPY), sliced(whole, index), g.shape, g)
        return whole

    return record(sliced(x, index), (x, among_zeros))
