"""Sorting, and the largest elements."""

from typing import Any

from .._base.checks import count
from .._base.dtypes import FLOAT32, INT32
from .._base.tensor import Bounds
from .._kernels.sort import Argsort
from .arithmetic import minimum, where
from .array import Array, backend_of, tensor_of
from .indexing import gathered
from .operands import arrays, as_row_major, computed, filled, is_integer
from .shapes import axes_of_array


def _with_axis(x: Any, axis: int) -> tuple[Array, int]:
    (x,) = arrays(x)
    if not x.ndim:
        raise ValueError("a single number has no axis to sort along")
    return x, axes_of_array(x, [axis])[0]


def first_in_order(x: Array, k: int, axis: int, descending: bool) -> Array:
    """The positions of the first k along the axis."""
    lines = as_row_major(x.detach().swapaxes(axis, -1), INT32 if is_integer(x) else FLOAT32)
    *outer, length = lines.shape
    matrix = lines.reshape(x.size // max(1, length), length)
    order = computed(Argsort(descending), (len(matrix), k), matrix, type_=INT32)
    tensor_of(order).storage.bounds = Bounds(0, 0, length - 1)
    return order.reshape(*outer, k).swapaxes(axis, -1)


def argsort(x: Any, axis: int = -1) -> Array:
    """The int32 positions that sort x. Equal elements keep their order, and NaN comes last."""
    x, axis = _with_axis(x, axis)
    return first_in_order(x, x.shape[axis], axis, descending=False)


def sort(x: Any, axis: int = -1) -> Array:
    """In ascending order, with NaN last."""
    x, axis = _with_axis(x, axis)
    return gathered(x, argsort(x, axis), axis, unique=True)


def topk(x: Any, k: int, axis: int = -1) -> tuple[Array, Array]:
    """The k largest elements along the axis, from the largest down, and their int32 positions.

    Of equal elements the earlier comes first. NaN counts as the largest, as in torch.
    """
    x, axis = _with_axis(x, axis)
    if (k := count("k", k)) > x.shape[axis]:
        raise ValueError(f"k is {k}, but axis {axis} of shape {x.shape} is shorter than that")
    indices = first_in_order(x, k, axis, descending=True)
    return gathered(x, indices, axis, unique=True), indices


def bisect(edges: Array, x: Array, right: bool) -> Array:
    """For each value, the number of sorted edges below it. With `right`, equal ones count too."""
    length, values = edges.shape[-1], x.reshape(-1) if edges.ndim == 1 else x
    found = filled(backend_of(x), values.shape, 0, INT32)
    for step in (2**i for i in reversed(range(length.bit_length()))):
        edge = gathered(edges, minimum(found + step, length) - 1, edges.ndim - 1)
        is_before = ~(values < edge) if right else ~(values <= edge)
        found = where(is_before & (found + step <= length), found + step, found)
    return found.reshape(x.shape)
