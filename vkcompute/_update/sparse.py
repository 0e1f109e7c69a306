"""A sparse gradient in a step. The rows that it touches are gathered, updated and put back.

So a rule and its options see small dense tensors, and the cost follows those rows.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod
from typing import Any, cast

import numpy as np

from .._array.array import Array, backend_of, tensor_of, wrap
from .._array.operands import as_array, filled
from .._array.sparse import SparseGradient, densified
from .._base.dtypes import INT32, HostArray, is_real, maths_dtype
from .._base.tensor import Tensor, dense, empty
from .._engine.backend import Backend
from .._engine.cpu import CPU
from .._kernels.index import FirstEqual, Gather, Scatter
from .._kernels.update.rule import GRADIENTS, STATES, WEIGHTS, Columns
from .operands import check_shape

_MARKS = STATES + 2  # the column in which SparseAdam's rule takes the touched rows
# How to see a framework's sparse tensors. Each gives None for a dense one.
SPARSE_VIEWERS: dict[type, Callable[[Any], SparseGradient | None]] = {}


def as_sparse(gradient: Any) -> SparseGradient | None:
    if type(gradient) is SparseGradient:
        return gradient
    return next(
        (view(gradient) for t, view in SPARSE_VIEWERS.items() if isinstance(gradient, t)), None
    )


def sparse_among(gradients: Sequence[Any]) -> dict[int, SparseGradient]:
    """By position. It is quick where there are only arrays."""
    if {*map(type, gradients)} <= {Array, np.ndarray}:
        return {}
    return {i: own for i, x in enumerate(gradients) if (own := as_sparse(x)) is not None}


def drop_sparse(parameter: Any) -> bool:
    """Whether its gradient was sparse. Zeros that were left in one would pile up."""
    if is_sparse := as_sparse(getattr(parameter, "grad", None)) is not None:
        parameter.grad = None
    return is_sparse


class TouchedRows:
    """Of one tensor in one step. `gradient` is the dense one that the update gets."""

    gradient: Any
    touched: Any = None  # for a rule that has to know, if the gradient is that of the whole table

    def __init__(
        self,
        backend: Backend,
        given: SparseGradient,
        weights: Any,
        label: str,
        is_compact: bool,
        marks_rows: bool,
    ) -> None:
        """Unless it `is_compact`, the update goes through the whole table."""
        check_shape(given, weights, label)
        if not is_real(given.values.dtype):
            raise TypeError(f"{label} must hold real numbers, not {given.values.dtype}")
        self._backend, self._row_axes = backend, given.row_axes
        on_device = isinstance(given.values, Array) and backend_of(given.values) is not CPU
        if on_device and backend_of(given.values) is not backend:
            raise ValueError(f"{label} is on another device than the optimizer")
        self.is_compact = is_compact and given.values.size > 0
        if on_device and type(weights) is Tensor:
            self._on_device(given, marks_rows)
        else:
            self._on_host(given, maths_dtype(weights.dtype), label, is_compact, marks_rows)

    def _on_device(self, given: SparseGradient, marks_rows: bool) -> None:
        backend = self._backend
        indices, values = (as_array(backend, x) for x in given[:2])
        self.is_compact &= FirstEqual.fits(len(indices), cast(Any, backend).largest_binding)
        if not self.is_compact:
            self.gradient = densified(given)
            if marks_rows:
                ones = filled(backend, values.shape, 1.0)
                self.touched = tensor_of(densified(given._replace(values=ones)))
            return
        # A row's sum goes to its first place. Its other places get 0, and are not put back.
        firsts, unique = (empty(backend, indices.shape, INT32) for _ in range(2))
        backend.launch(FirstEqual(), [firsts, unique], [tensor_of(indices)])
        self.gradient = densified(SparseGradient(wrap(firsts), values, values.shape))
        self._device_rows = tensor_of(indices), unique

    def _on_host(
        self, given: SparseGradient, dtype: Any, label: str, is_compact: bool, marks_rows: bool
    ) -> None:
        indices = np.asarray(_shared(given.indices))
        rows, places = np.unique(indices, return_inverse=True)
        if len(rows) and not 0 <= rows[0] <= rows[-1] < prod(self._row_axes):
            raise IndexError(f"{label} has an index that is out of range")
        values = _shared(given.values).astype(dtype, copy=False)
        self.is_compact = is_compact and 0 not in given.shape
        # With a length that is a power of two, a few prepared steps serve all batches.
        length = 1 << max(0, len(rows) - 1).bit_length()
        sums = _summed_rows(values, places, length)
        self._rows, self._padded = rows, np.concatenate([rows, np.zeros(length - len(rows), int)])
        self.gradient = sums if self.is_compact else self._spread(sums, given.shape)
        if marks_rows and not self.is_compact:
            self.touched = self._spread(np.ones_like(sums), given.shape)

    def _spread(self, rows: HostArray, shape: Sequence[int]) -> HostArray:
        table = np.zeros(shape, rows.dtype)
        if table.size:
            self.put_back(rows, table)
        return table

    @cached_property
    def _device_rows(self) -> tuple[Tensor, Tensor]:
        """Those to gather, and those to put back, with −1 for the places that are not."""
        unique = np.where(np.arange(len(self._padded)) < len(self._rows), self._padded, -1)
        upload = self._backend.upload
        return upload(self._padded.astype(np.int32)), upload(unique.astype(np.int32))

    def _index(self, rows: HostArray) -> Any:
        return np.unravel_index(rows, self._row_axes) if self._row_axes else None

    def _as_matrices(self, table: Tensor, part: Tensor, rows: Tensor) -> list[Tensor]:
        width = part.size // rows.size
        shapes = (table, width), (part, width), (rows, 1)
        return [x.at(dense((x.size // n, n), x.layout.type)) for x, n in shapes]

    def gathered(self, table: Any) -> Any:
        if type(table) is not Tensor:
            return None if table is None else np.ascontiguousarray(table[self._index(self._padded)])
        part = empty(self._backend, self.gradient.shape, table.layout.type)
        table, target, rows = self._as_matrices(table, part, self._device_rows[0])
        self._backend.launch(Gather(0), [target], [table, rows])
        return part

    def put_back(self, part: Any, table: Any) -> None:
        if type(table) is Tensor:
            table, *inputs = self._as_matrices(table, part, self._device_rows[1])
            self._backend.launch(Scatter(0, unique=True), [table], inputs)
        elif table is not None and len(self._rows):
            table[self._index(self._rows)] = part[: len(self._rows)]


def _shared(values: Any) -> Any:
    if not isinstance(values, Array):
        return values
    return CPU.share(tensor_of(values)) if backend_of(values) is CPU else values.numpy()


def _summed_rows(values: HostArray, places: HostArray, length: int) -> HostArray:
    """NumPy's `add.at` is quick only along one axis."""
    sums, width = np.zeros((length, *values.shape[1:]), values.dtype), prod(values.shape[1:])
    with np.errstate(all="ignore"):
        np.add.at(
            sums.reshape(-1), (places[:, None] * width + np.arange(width)).ravel(), values.ravel()
        )
    return sums


def on_touched_rows(
    sparse: dict[int, TouchedRows], columns: Columns, update: Callable[[Columns], None]
) -> None:
    """Calls `update` with columns in which these tensors have only their touched rows."""
    if not sparse:
        return update(columns)
    own = [*map(list, columns)]
    for i, rows in sparse.items():
        if rows.touched is not None:
            own[_MARKS][i] = rows.touched
        for column in own[GRADIENTS + 1 :] if rows.is_compact else ():
            column[i] = rows.gathered(column[i])
    update(own)
    for i, rows in sparse.items():
        for parts, tables in zip(own[WEIGHTS:], columns[WEIGHTS:], strict=True):
            if rows.is_compact:
                rows.put_back(parts[i], tables[i])
