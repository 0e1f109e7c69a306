"""torch's ways to read and write by index. None of them changes its input."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from ... import ops
from ..._array.array import Array, backend_of, tensor_of
from ..._array.indexing import checked_positions, gathered, on_axis, scattered, slice_of
from ..._array.operands import as_array, converted, filled, result_type
from ..._array.ranges import check_values
from ..._base.dtypes import INT32
from ..._base.errors import Error
from ..._base.tensor import broadcast_shape, row_major
from ..._engine.trace import local
from ..._kernels.value_check import ValueCheck

Indices = Sequence[Array | None]


def on_scalars(function: Callable[..., Array]) -> Callable[..., Array]:
    """For an operation along an axis, to which torch's single numbers have the shape (1,)."""

    def call(x: Array, dim: int, *others: Any, **options: Any) -> Array:
        given = [z.reshape(1) if isinstance(z, Array) and not z.ndim else z for z in (x, *others)]
        result = function(given[0], dim % given[0].ndim, *given[1:], **options)
        return result if x.ndim or result.size != 1 else result.reshape(())

    return call


def cat(parts: Sequence[Array], dim: int = 0) -> Array:
    """torch skips those of shape (0,), with which caches start."""
    kept = [x for x in parts if x.shape != (0,)] or parts[:1]
    return kept[0] if len(kept) == 1 else ops.concatenate(kept, dim)


def _trimmed(x: Array, like: Array, but: int | None) -> Array:
    return slice_of(x, [slice(None if i == but else n) for i, n in enumerate(like.shape)])


def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    if not index.size:
        return filled(backend_of(x), index.shape, 0)
    x, positions = (z if z.ndim else z.reshape(1) for z in (x, index))
    taken = ops.take_along_axis(_trimmed(x, positions, dim % x.ndim), positions, dim)
    return taken.reshape(index.shape)


def scatter_along(adds: bool, x: Array, axis: int, index: Array, values: Any, **reduce: str) -> Any:
    if reduce:
        raise Error("vkcompute has no scatter with reduce; use scatter_reduce")
    if not index.size:
        return x
    if isinstance(values, Array):
        values = _trimmed(values, index, None)
    else:
        values = filled(backend_of(x), (), values, result_type(x))
    part = _trimmed(x, index, axis)
    written = scattered(part, checked_positions(x, index, axis), values, axis, adds)
    if part.shape == x.shape:
        return written
    result = converted(x, result_type(x, written))
    result[tuple(map(slice, part.shape))] = written
    return result


def _from_the_front(index: Array, length: int) -> Array:
    """Checked, with negative indices counted from the end."""
    tensor, message = tensor_of(index), f"index {{}} is out of range for an axis of length {length}"
    check_values(tensor, ValueCheck(-length, length - 1, IndexError, message))
    bounds = tensor.storage.bounds
    if bounds is not None and bounds.lowest >= 0 and local.trace is None:
        return index
    return ops.where(index < 0, index + length, index)


class _AdvancedIndex:
    """Several arrays of indices as one, along an axis into which the indexed axes are joined."""

    def __init__(self, x: Array, indices: Indices) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        others = [i for i in range(x.ndim) if i not in given]
        lengths = tuple(x.shape[i] for i in given)
        # As in NumPy, the result's new axes come first if a slice parts the arrays.
        self.axis = min(given) if max(given) - min(given) < len(given) else 0
        self.order = [*others[: self.axis], *given, *others[self.axis :]]
        self.moved = tuple(x.shape[i] for i in self.order)
        before, after = self.moved[: self.axis], self.moved[self.axis + len(given) :]
        self.table = x.transpose(self.order).reshape(*before, prod(lengths), *after)
        pairs = zip(map(_from_the_front, given.values(), lengths), row_major(lengths), strict=True)
        terms = [index if stride == 1 else index * stride for index, stride in pairs]
        flat = sum(terms[1:], terms[0])
        self.positions = on_axis(flat, self.axis, self.table.ndim)
        self.shape = (*before, *flat.shape, *after)
        self.flat_shape = (*before, flat.size, *after)


def index(x: Array, indices: Indices) -> Array:
    picked = _AdvancedIndex(x, indices)
    return gathered(picked.table, picked.positions, picked.axis).reshape(picked.shape)


def index_put(x: Array, indices: Indices, values: Array, accumulate: bool = False) -> Array:
    picked = _AdvancedIndex(x, indices)
    values = ops.broadcast_to(values, broadcast_shape(values.shape, picked.shape))
    values = values.reshape(picked.flat_shape)
    table = scattered(picked.table, picked.positions, values, picked.axis, accumulate)
    return table.reshape(picked.moved).transpose([*map(picked.order.index, range(x.ndim))])


def searchsorted(edges: Array, x: Any, right: bool = False, side: str = "", **options: Any) -> Any:
    """By bisection. `options` are `sorter` and `out_int32`."""
    if options.get("sorter") is not None:
        edges = ops.take_along_axis(edges, options["sorter"])
    x, length = as_array(backend_of(edges), x), edges.shape[-1]
    values = x.reshape(-1) if edges.ndim == 1 else x
    found = filled(backend_of(x), values.shape, 0, INT32)
    for step in (2**i for i in reversed(range(length.bit_length()))):
        edge = gathered(edges, ops.minimum(found + step, length) - 1, edges.ndim - 1)
        is_before = ~(values < edge) if right or side == "right" else ~(values <= edge)
        found = ops.where(is_before & (found + step <= length), found + step, found)
    return found.reshape(x.shape)
