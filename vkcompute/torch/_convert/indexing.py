"""torch's views, and its ways to read and write by index. None of them changes its input."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
import torch

from ... import ops
from ..._array.array import Array, backend_of, tensor_of
from ..._array.autograd import record, unchanged
from ..._array.compute import compute_on
from ..._array.indexing import along, checked_positions, gathered, on_axis, scattered, slice_of
from ..._array.operands import converted, filled, is_integer, is_mask, result_type
from ..._array.ranges import check_values
from ..._array.shapes import axes_of_array
from ..._base.dtypes import INT32
from ..._base.tensor import Shape, broadcast_shape, row_major
from ..._engine.trace import local
from ..._kernels.value_check import ValueCheck

Indices = Sequence[Array | None]


def _axis(x: Array, dim: int) -> int:
    return axes_of_array(x, dim)[0]


def on_scalars(function: Callable[..., Array]) -> Callable[..., Array]:
    """For an operation along an axis, to which torch's single numbers have the shape (1,)."""

    def call(x: Array, dim: int, *others: Any, **options: Any) -> Array:
        given = [z.reshape(1) if isinstance(z, Array) and not z.ndim else z for z in (x, *others)]
        result = function(given[0], _axis(given[0], dim), *given[1:], **options)
        return result if x.ndim or result.size != 1 else result.reshape(())

    return call


def unsqueeze(x: Array, dim: int) -> Array:
    axis = dim % (x.ndim + 1)
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Array, dims: Sequence[int]) -> Array:
    return x.squeeze([dim for dim in dims if x.ndim and x.shape[dim] == 1])


def expand(x: Array, size: Shape, implicit: bool = False) -> Array:
    own = (1,) * (len(size) - x.ndim) + x.shape
    return ops.broadcast_to(x, [old if n == -1 else n for old, n in zip(own, size, strict=True)])


def repeat(x: Array, repeats: Shape) -> Array:
    pairs = [*zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape, strict=True)]
    spread = x.reshape([n for _, length in pairs for n in (1, length)])
    return ops.broadcast_to(spread, [n for pair in pairs for n in pair]).reshape(
        [*map(prod, pairs)]
    )


def sliced(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    return along(x, _axis(x, dim), slice(start, end, step))


def select(x: Array, dim: int, index: int) -> Array:
    return x[(*[slice(None)] * _axis(x, dim), index)]


def split(x: Array, sizes: Sequence[int], dim: int = 0) -> list[Array]:
    return ops.split(x, [*accumulate(sizes)][:-1], dim)


def cat(parts: Sequence[Array], dim: int = 0) -> Array:
    """torch skips those of shape (0,), with which caches start."""
    kept = [x for x in parts if x.shape != (0,)] or parts[:1]
    return kept[0] if len(kept) == 1 else ops.concatenate(kept, dim)


def flip(x: Array, dims: Sequence[int]) -> Array:
    for dim in dims if x.ndim else ():
        x = ops.take(x, np.arange(x.shape[dim])[::-1], dim)
    return x


def unfold(x: Array, dim: int, size: int, step: int) -> Array:
    x, axis = (x, _axis(x, dim)) if x.ndim else (x.reshape(1), None)
    starts = np.arange(0, x.shape[dim] - size + 1, step)
    windows = ops.take(x, starts[:, None] + np.arange(size), dim)
    if axis is None:
        return windows.reshape(size)
    return windows.transpose([*(i for i in range(windows.ndim) if i != axis + 1), axis + 1])


def diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    pair = axes_of_array(x, [dim1, dim2])
    x = x.transpose([*(i for i in range(x.ndim) if i not in pair), *pair])
    *others, rows, columns = x.shape
    positions = np.arange(rows * columns).reshape(rows, columns).diagonal(offset)
    return ops.take(x.reshape(*others, rows * columns), positions, -1)


def constant_pad(x: Array, pad: Sequence[int], value: float = 0) -> Array:
    """The pairs start at the last axis, and a negative width cuts."""
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + [*zip(pad[::2], pad[1::2], strict=True)][::-1]
    value = int(value) if is_integer(x) else value
    padded = ops.pad(x, np.maximum(pairs, 0).reshape(-1, 2), constant_values=value)
    return slice_of(padded, [slice(max(0, -a), b if b < 0 else None) for a, b in pairs])


def _copy_of(x: Array, to_hold: Array) -> Array:
    return record(converted(x, result_type(x, to_hold)), (x, unchanged))


def slice_scatter(
    x: Array, values: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    result = _copy_of(x, values)
    result[(*[slice(None)] * _axis(x, dim), slice(start, end, step))] = values
    return result


def select_scatter(x: Array, values: Array, dim: int, index: int) -> Array:
    start = index % x.shape[dim]
    return slice_scatter(x, unsqueeze(values, _axis(x, dim)), dim, start, start + 1)


def _trimmed(x: Array, like: Array, but: int | None) -> Array:
    return slice_of(x, [slice(None if i == but else n) for i, n in enumerate(like.shape)])


def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    if not index.size:
        return filled(backend_of(x), index.shape, 0)
    x, positions = (z if z.ndim else z.reshape(1) for z in (x, index))
    taken = ops.take_along_axis(_trimmed(x, positions, _axis(x, dim)), positions, dim)
    return taken.reshape(index.shape)


def scatter_along(x: Array, axis: int, index: Array, values: Any, adds: bool = False) -> Array:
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
    result = _copy_of(x, written)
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
        others, lengths = (
            [i for i in range(x.ndim) if i not in given],
            tuple(x.shape[i] for i in given),
        )
        # As in NumPy, the result's new axes come first if a slice parts the arrays.
        self.axis = min(given) if max(given) - min(given) < len(given) else 0
        self.order = [*others[: self.axis], *given, *others[self.axis :]]
        self.moved = tuple(x.shape[i] for i in self.order)
        before, after = self.moved[: self.axis], self.moved[self.axis + len(given) :]
        self.table = x.transpose(self.order).reshape(*before, prod(lengths), *after)
        terms = [
            _from_the_front(index, n) * stride if stride != 1 else _from_the_front(index, n)
            for index, n, stride in zip(given.values(), lengths, row_major(lengths), strict=True)
        ]
        flat = sum(terms[1:], terms[0])
        self.positions = on_axis(flat, self.axis, self.table.ndim)
        self.shape = (*before, *flat.shape, *after)
        self.flat_shape = (*before, flat.size, *after)


def index(x: Array, indices: Indices) -> Array:
    picked = _AdvancedIndex(x, indices)
    return gathered(picked.table, picked.positions, picked.axis).reshape(picked.shape)


def index_put(x: Array, indices: Indices, values: Array, accumulate: bool = False) -> Array:
    axis, first = next((axis, index) for axis, index in enumerate(indices) if index is not None)
    if is_mask(first):  # It is the only index, and all its places get the same values.
        mask = first.reshape((*first.shape, *[1] * (x.ndim - axis - first.ndim)))
        return ops.where(mask, x + values if accumulate else values, x).reshape(x.shape)
    picked = _AdvancedIndex(x, indices)
    values = ops.broadcast_to(values, broadcast_shape(values.shape, picked.shape))
    table = scattered(
        picked.table, picked.positions, values.reshape(picked.flat_shape), picked.axis, accumulate
    )
    return table.reshape(picked.moved).transpose([*map(picked.order.index, range(x.ndim))])


def index_fill(x: Array, axis: int, positions: Array, value: Any) -> Array:
    zeros = filled(backend_of(x), (x.shape[axis],), 0.0)
    chosen = index_put(zeros, [positions], filled(backend_of(x), (), 1.0))
    return ops.where(on_axis(chosen, axis, x.ndim), value, x)


def diagonal_scatter(
    x: Array, values: Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Array:
    pair = axes_of_array(x, [dim1, dim2])
    order = [*(i for i in range(x.ndim) if i not in pair), *pair]
    steps = compute_on(backend_of(x)).arange(values.shape[-1])
    places = [*[None] * (x.ndim - 2), steps + max(0, -offset), steps + max(0, offset)]
    return index_put(x.transpose(order), places, values).transpose(np.argsort(order).tolist())


def one_hot(x: Array, num_classes: int) -> Array:
    zeros = filled(backend_of(x), (*x.shape, num_classes), 0, INT32)
    return scatter_along(zeros, x.ndim, x[..., None], 1)


@lru_cache(64)
def _interpolation_terms(length: int, kind: str, size: Any, scale: Any, corners: Any) -> list[Any]:
    """The positions and weights from which torch interpolates along one axis."""
    lines = torch.eye(length)[None, :, :, None]
    matrix = torch.nn.functional.interpolate(
        lines, size and (size, 1), scale and (scale, 1), kind, corners
    )[0, :, :, 0]
    positions = matrix.abs().topk(int(matrix.count_nonzero(0).max()), 0).indices
    return [*zip(positions.numpy(), matrix.gather(0, positions).numpy(), strict=True)]


def upsample(kind: str, x: Array, size: Any, corners: bool | None, scales: Any) -> Array:
    for axis in (2, 3):
        own = size and size[axis - 2], scales and scales[axis - 2]
        terms = []
        for positions, weights in _interpolation_terms(x.shape[axis], kind, *own, corners):
            term = ops.take(x, positions, axis)
            terms.append(
                term if (weights == 1).all() else term * weights.reshape(-1, *[1] * (3 - axis))
            )
        x = sum(terms[1:], terms[0])
    return x
