"""torch's operations along an axis, with its arguments. None of them changes its input.

`dispatch` gives their results torch's shapes, so `keepdim` can be ignored.
"""

from collections.abc import Callable, Sequence
from math import inf, nan
from typing import Any

from ... import ops
from ..._array import arithmetic, reductions
from ..._array.array import Array, backend_of
from ..._array.compute import compute_on
from ..._array.indexing import along, checked_positions, gathered, on_axis, scattered, slice_of
from ..._array.operands import arrays, as_floats, converted, is_integer, is_mask, result_type
from ..._array.sorting import bisect, first_in_order
from ..._base.errors import Error
from .elementwise import full_like, times


def without_overflow(function: Callable[..., Array]) -> Callable[..., Array]:
    """torch's integers have 64 bits, so ours must not wrap around."""

    def checked(x: Array, *args: Any, **options: Any) -> Array:
        result = function(x, *args, **options)
        if is_integer(x) and not is_mask(x) and result.size:
            arithmetic.check_no_overflow(result, function(as_floats(x), *args, **options))
        return result

    return checked


def reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    """In torch, an empty list of axes means all."""
    return lambda x, dim=None, *_: function(x, None if dim == [] else dim, keepdims=True)


sum, mean = without_overflow(reduction(reductions.sum_of)), reduction(reductions.mean_of)
cumsum = without_overflow(ops.cumsum)
cumprod = without_overflow(lambda x, dim: reductions.scan(x, dim % x.ndim, arithmetic.MULTIPLY))
amax, amin = reduction(reductions.max_of), reduction(reductions.min_of)
argmax = reduction(reductions.argmax_of)
argmin = reduction(lambda x, *args, **options: reductions.argmax_of(-x, *args, **options))


def extreme(of_all: Any, find: Any, x: Array, dim: Any = None, keepdim: bool = False) -> Any:
    """`max` or `min`. Along an axis, it also gives the position of the first among ties."""
    if dim is None:
        return of_all(x)
    position = find(x, dim)
    return ops.take_along_axis(x, position, dim), position


def var(x: Array, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    biased = reduction(Array.var)(x, dim)
    count = x.size // max(1, biased.size)
    freedom = count - (1 if correction is None else correction)
    return times(biased, count / freedom if freedom > 0 else inf if count else nan)


def topk(x: Array, k: int, dim: int = -1, largest: bool = True, *_: object) -> tuple[Array, Array]:
    positions = first_in_order(x, k, dim % x.ndim, largest)
    return gathered(x, positions, dim % x.ndim), positions


def sort(x: Array, dim: int = -1, descending: bool = False, stable: bool = True) -> Any:
    return topk(x, x.shape[dim], dim, descending)


def running(pick: Any, x: Array, dim: int) -> tuple[Array, Array]:
    """`cummax` or `cummin`. Among ties it takes the last."""
    values = reductions.scan(x, axis := dim % x.ndim, pick)
    steps = on_axis(compute_on(backend_of(x)).arange(x.shape[axis]), axis, x.ndim)
    positions = ops.where((values == x) | (x != x), steps, 0)
    return values, reductions.scan(positions, axis, arithmetic.MAXIMUM)


def prod(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    x, axis = (x.reshape(-1), 0) if dim is None else (x, dim % x.ndim)
    padded = ops.pad(x, [(int(i == axis), 0) for i in range(x.ndim)], constant_values=1)
    return along(cumprod(padded, axis), axis, slice(-1, None))


def cat(parts: Sequence[Array], dim: int = 0) -> Array:
    """torch skips those of shape (0,), with which caches start."""
    kept = [x for x in parts if x.shape != (0,)] or parts[:1]
    return kept[0] if len(kept) == 1 else ops.concatenate(kept, dim)


def _trimmed(x: Array, like: Array, but: int | None) -> Array:
    return slice_of(x, [slice(None if i == but else n) for i, n in enumerate(like.shape)])


def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    if not index.size:
        return full_like(index, 0)
    return ops.take_along_axis(_trimmed(x, index, dim % x.ndim), index, dim)


def scatter_along(adds: bool, x: Array, dim: int, index: Array, values: Any, **reduce: str) -> Any:
    if reduce:
        raise Error("vkcompute has no scatter with reduce; use scatter_reduce")
    if not index.size:
        return x
    if not isinstance(values, Array):
        values = full_like(index, (bool if is_mask(x) else int if is_integer(x) else float)(values))
    part, values = _trimmed(x, index, axis := dim % x.ndim), _trimmed(values, index, None)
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
    return bisect(edges, arrays(edges, x)[1], right or side == "right")
