"""torch's ways to read and write by index. None of them changes its input."""

from collections.abc import Sequence
from typing import Any

from ... import ops
from ..._array.array import Array, backend_of
from ..._array.indexing import checked_positions, scattered, slice_of
from ..._array.operands import as_array, converted, filled, result_type
from ..._array.sorting import bisect
from ..._base.errors import Error


def cat(parts: Sequence[Array], dim: int = 0) -> Array:
    """torch skips those of shape (0,), with which caches start."""
    kept = [x for x in parts if x.shape != (0,)] or parts[:1]
    return kept[0] if len(kept) == 1 else ops.concatenate(kept, dim)


def _trimmed(x: Array, like: Array, but: int | None) -> Array:
    return slice_of(x, [slice(None if i == but else n) for i, n in enumerate(like.shape)])


def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    if not index.size:
        return filled(backend_of(x), index.shape, 0)
    return ops.take_along_axis(_trimmed(x, index, dim % x.ndim), index, dim)


def scatter_along(adds: bool, x: Array, dim: int, index: Array, values: Any, **reduce: str) -> Any:
    if reduce:
        raise Error("vkcompute has no scatter with reduce; use scatter_reduce")
    if not index.size:
        return x
    if isinstance(values, Array):
        values = _trimmed(values, index, None)
    else:
        values = filled(backend_of(x), (), values, result_type(x))
    axis = dim % x.ndim
    part = _trimmed(x, index, axis)
    written = scattered(part, checked_positions(x, index, axis), values, axis, adds)
    if part.shape == x.shape:
        return written
    result = converted(x, result_type(x, written))
    result[tuple(map(slice, part.shape))] = written
    return result


def searchsorted(edges: Array, x: Any, right: bool = False, side: str = "", **options: Any) -> Any:
    """`options` are `sorter` and `out_int32`."""
    if options.get("sorter") is not None:
        edges = ops.take_along_axis(edges, options["sorter"])
    return bisect(edges, as_array(backend_of(edges), x), right or side == "right")
