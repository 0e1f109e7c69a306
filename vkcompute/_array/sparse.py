"""Sparse gradients: those of a table of which only some rows were looked up."""

from typing import Any, NamedTuple, NoReturn, cast

import numpy as np

from .._base.dtypes import FLOAT32, INT32, HostArray
from .._base.tensor import Shape
from .array import Array, backend_of, tensor_of, wrap
from .autograd import Edge, Node, save, source_of, wants_gradient
from .indexing import checked_positions, on_axis, scatter, take
from .joining import concatenate
from .modes import no_grad
from .operands import arrays, converted

_NO_ARITHMETIC = "a sparse gradient takes no arithmetic; use its .values, or its .numpy()"


class SparseGradient(NamedTuple):
    """`values[i]` adds to row `indices[i]` of a gradient that is otherwise 0. Rows may repeat.

    If `values` has fewer axes than `shape`, the first few of those count as one.
    """

    indices: Any
    values: Any
    shape: Shape

    @property
    def row_axes(self) -> Shape:
        return self.shape[: len(self.shape) - len(self.values.shape) + 1]

    def numpy(self) -> HostArray:
        """The dense gradient."""
        values = np.asarray(self.values)
        dense = np.zeros((np.prod(self.row_axes, dtype=int), *values.shape[1:]), values.dtype)
        np.add.at(dense, np.asarray(self.indices), values)
        return dense.reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return self.numpy().astype(dtype or self.values.dtype, copy=False)

    # A tuple would repeat itself, or join the other.
    def __mul__(self, other: object) -> NoReturn:
        raise TypeError(_NO_ARITHMETIC)

    def __rmul__(self, other: object) -> NoReturn:
        raise TypeError(_NO_ARITHMETIC)

    def __truediv__(self, other: object) -> NoReturn:
        raise TypeError(_NO_ARITHMETIC)

    def __add__(self, other: object) -> NoReturn:
        raise TypeError(_NO_ARITHMETIC)


def take_sparsely(table: Array, positions: Any) -> Array:
    """The rows of a matrix, whose gradient stays sparse if it is a parameter."""
    indices, shape = checked_positions(table, positions, 0), table.shape
    with no_grad():
        result = take(table, indices).detach()

    def pull_back(g: Array, indices: Array) -> SparseGradient:
        # These are copies, since both may change before the optimizer's step.
        rows = converted(indices, INT32).reshape(-1)
        return SparseGradient(rows, converted(g, FLOAT32).reshape(-1, shape[1]), shape)

    if wants_gradient(table):
        result._node = Node([Edge(source_of(table), shape, pull_back, [save(indices)], True)])
    return result


def add_to_dense(total: Array, gradient: SparseGradient) -> Array:
    """Adds a sparse gradient to a dense one, in place."""
    _, indices, values = arrays(total, gradient.indices, gradient.values)
    scatter(tensor_of(total), values, on_axis(indices, 0, total.ndim), 0, adds=True)
    return total


def densified(gradient: SparseGradient) -> Array:
    return add_to_dense(wrap(backend_of(gradient.values).zeros(gradient.shape)), gradient)


def summed(a: Any, b: Any) -> Any:
    """A new gradient from two, of which at least one is sparse. It is sparse if both are."""
    if not isinstance(a, SparseGradient):
        return add_to_dense(converted(arrays(a, b.values)[0], FLOAT32), b)
    if not isinstance(b, SparseGradient):
        return add_to_dense(converted(cast(Array, b), FLOAT32), a)
    return SparseGradient(concatenate([a[0], b[0]]), concatenate([a[1], b[1]]), a.shape)
