"""torch's reductions, with its arguments. `dispatch` adds or drops axes of length 1."""

from collections.abc import Callable
from math import inf, nan
from typing import Any

from ... import ops
from ..._array import arithmetic, reductions
from ..._array.array import Array, backend_of
from ..._array.compute import compute_on
from ..._array.indexing import along, gathered, on_axis
from ..._array.operands import as_floats, converted, is_integer, is_mask
from ..._array.sorting import first_in_order
from .elementwise import mul, times


def summing(function: Callable[..., Array]) -> Callable[..., Array]:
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


sum, mean = summing(reduction(reductions.sum_of)), reduction(reductions.mean_of)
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


def scan(combine: Callable[..., Array], x: Array, dim: int) -> Array:
    """At each turn, an element takes in the one that is twice as far back."""
    x, axis = converted(x), dim % x.ndim
    for step in (2**i for i in range((x.shape[axis] - 1).bit_length())):
        later = along(x, axis, slice(step, None))
        later[...] = combine(along(x, axis, slice(-step)), later)
    return x


def running(pick: Callable[..., Array], x: Array, dim: int) -> tuple[Array, Array]:
    """`cummax` or `cummin`. Among ties it takes the last."""
    values = scan(pick, x, dim)
    steps = on_axis(compute_on(backend_of(x)).arange(x.shape[dim]), dim % x.ndim, x.ndim)
    return values, scan(ops.maximum, ops.where((values == x) | (x != x), steps, 0), dim)


def prod(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    x, axis = (x.reshape(-1), 0) if dim is None else (x, dim % x.ndim)
    padded = ops.pad(x, [(int(i == axis), 0) for i in range(x.ndim)], constant_values=1)
    return along(scan(mul, padded, axis), axis, slice(-1, None))
