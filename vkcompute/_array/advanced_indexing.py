"""Reading and writing by several arrays of indices at once, with NumPy's rules."""

from collections.abc import Sequence
from math import prod

from .._base.tensor import broadcast_shape, row_major
from .._engine.trace import local
from .._kernels.value_check import ValueCheck
from .arithmetic import where
from .array import Array, tensor_of
from .indexing import gathered, on_axis, scattered
from .ranges import check_values
from .shapes import broadcast_to

Indices = Sequence[Array | None]  # for each axis, with None for all of it


def _from_the_front(index: Array, length: int) -> Array:
    """Checked, with negative indices counted from the end."""
    tensor, message = tensor_of(index), f"index {{}} is out of range for an axis of length {length}"
    check_values(tensor, ValueCheck(-length, length - 1, IndexError, message))
    bounds = tensor.storage.bounds
    if bounds is not None and bounds.lowest >= 0 and local.trace is None:
        return index
    return where(index < 0, index + length, index)


class _AdvancedIndex:
    """Several arrays of indices as one, along an axis into which the indexed axes are joined."""

    def __init__(self, x: Array, indices: Indices) -> None:
        by_axis = {axis: index for axis, index in enumerate(indices) if index is not None}
        others = [i for i in range(x.ndim) if i not in by_axis]
        lengths = tuple(x.shape[i] for i in by_axis)
        # As in NumPy, the result's new axes come first if a slice parts the arrays.
        self.axis = min(by_axis) if max(by_axis) - min(by_axis) < len(by_axis) else 0
        self.order = [*others[: self.axis], *by_axis, *others[self.axis :]]
        self.moved = tuple(x.shape[i] for i in self.order)
        before, after = self.moved[: self.axis], self.moved[self.axis + len(by_axis) :]
        self.table = x.transpose(self.order).reshape(*before, prod(lengths), *after)
        pairs = zip(
            map(_from_the_front, by_axis.values(), lengths), row_major(lengths), strict=True
        )
        terms = [index if stride == 1 else index * stride for index, stride in pairs]
        flat = sum(terms[1:], terms[0])
        self.positions = on_axis(flat, self.axis, self.table.ndim)
        self.shape = (*before, *flat.shape, *after)
        self.flat_shape = (*before, flat.size, *after)


def index(x: Array, indices: Indices) -> Array:
    picked = _AdvancedIndex(x, indices)
    return gathered(picked.table, picked.positions, picked.axis).reshape(picked.shape)


def index_put(x: Array, indices: Indices, values: Array, accumulate: bool = False) -> Array:
    """A copy of x, with the values written or added there."""
    picked = _AdvancedIndex(x, indices)
    values = broadcast_to(values, broadcast_shape(values.shape, picked.shape))
    values = values.reshape(picked.flat_shape)
    table = scattered(picked.table, picked.positions, values, picked.axis, accumulate)
    return table.reshape(picked.moved).transpose([*map(picked.order.index, range(x.ndim))])
