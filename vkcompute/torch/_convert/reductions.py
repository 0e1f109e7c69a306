"""torch's reductions, with its arguments."""

from collections.abc import Callable, Sequence
from math import inf, nan
from typing import Any

import torch

from ... import ops
from ..._array import arithmetic, reductions
from ..._array.array import Array
from ..._array.operands import as_floats, is_integer, is_mask
from .elementwise import as_type, sign, times

Dims = int | Sequence[int] | None


def summing(function: Callable[..., Array]) -> Callable[..., Array]:
    """torch's integers have 64 bits, so ours must not wrap around."""

    def checked(x: Array, *args: Any, **options: Any) -> Array:
        result = function(x, *args, **options)
        if is_integer(x) and not is_mask(x) and result.size:
            arithmetic.check_no_overflow(result, function(as_floats(x), *args, **options))
        return result

    return checked


def axes(x: Array, dim: Dims) -> Dims:
    """In torch, no axes mean all, and a single number has an axis 0."""
    return None if not x.ndim or dim in ([], ()) else dim


def reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduced(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
        return function(x, axes(x, dim), keepdims=keepdim)

    return reduced


sum, mean = summing(reduction(reductions.sum_of)), reduction(reductions.mean_of)
amax, amin = reduction(reductions.max_of), reduction(reductions.min_of)
argmax = reduction(reductions.argmax_of)


def argmin(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return argmax(-x, dim, keepdim)


def any(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return x != 0 if dim == [] else sum(as_type(x, torch.bool), dim, keepdim) > 0


def with_position(find: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    """`max` or `min` along an axis. Among ties, the whole gradient goes to the first."""

    def pick(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
        position = find(x, dim, True)
        value = ops.take_along_axis(x, position, dim) if x.ndim else x
        return (
            (value, position)
            if keepdim or not x.ndim
            else (value.squeeze(dim), position.squeeze(dim))
        )

    return pick


def var(
    x: Array, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Array:
    biased = x.var(axes(x, dim), keepdims=keepdim)
    count = x.size // max(1, biased.size)
    freedom = count - (1 if correction is None else correction)
    return times(biased, count / freedom if freedom > 0 else inf if count else nan)


def _root(total: Array, order: float = 2) -> Array:
    """As in torch's norms, its gradient at 0 is 0."""
    safe = ops.where(total == 0, 1.0, total)
    return ops.where(total == 0, 0.0, ops.sqrt(safe) if order == 2 else safe ** (1 / order))


def std(x: Array, dim: Dims = None, **options: Any) -> Array:
    return _root(var(x, dim, **options))


def with_mean(spread: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    return lambda x, dim=None, keepdim=False, **options: (
        spread(x, dim, keepdim=keepdim, **options),
        mean(x, dim, keepdim),
    )


def vector_norm(x: Array, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Array:
    if abs(ord) == inf:
        return (amax if ord > 0 else amin)(abs(x), dim, keepdim)
    if ord in (0, 1):
        return sum(abs(x) if ord else abs(sign(x)), dim, keepdim)
    if ord == 2:
        return _root(sum(x**2, dim, keepdim))
    powers = ops.where(x == 0, 0.0 if ord > 0 else inf, ops.where(x == 0, 1.0, abs(x)) ** ord)
    return _root(sum(powers, dim, keepdim), ord)
