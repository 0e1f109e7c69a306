"""Arrays that see another's memory through strides."""

from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from .._array import Array
from .._backend import WRITE_ALIGNMENT, Shape
from .._dtypes import DType, HostArray
from .._lazy import LazyModule
from .._maths import Strided, reach, row_major, strided_view
from .._tape import refuse_reading

if TYPE_CHECKING:
    from . import _in_place, _launch
else:
    _in_place, _launch = LazyModule("ops._in_place"), LazyModule("ops._launch")


class View(Array):
    """Operations read it in place. Kernels and optimizers need a row-major array."""

    __slots__ = ("_place", "_shape")

    def __init__(self, base: Array, shape: Shape, strided: Strided) -> None:
        self._compute, self._contents = base._compute, base._contents
        self._grad, self._node, self._requires_grad = None, None, False
        self._shape, self._place = shape, strided

    @property
    def _strided(self) -> Strided:
        return self._place

    @property
    def _memory(self) -> Any:
        raise TypeError(
            f"{self} is a transposed or sliced view; use its row-major copy, x.astype(x.dtype)"
        )

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> DType:
        dtype: DType = self._strided.memory.dtype
        return dtype

    @property
    def size(self) -> int:
        return prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def numpy(self) -> HostArray:
        refuse_reading("an array")
        if not self.size:
            return np.empty(self._shape, self.dtype)
        memory, offset, strides = self._strided
        start = offset // WRITE_ALIGNMENT * WRITE_ALIGNMENT
        values = self._compute._backend.read(memory, start, offset + reach(self._shape, strides))
        return strided_view(Strided(values, offset - start, strides), self._shape).copy()

    def _write(self, values: HostArray) -> None:
        _in_place.copy_into(self, values)

    def __copy__(self) -> Array:
        return _launch.row_major_copy(self)


def view(base: Array, shape: Shape, offset: int, strides: Shape) -> Array:
    """A plain array, if it sees all of the memory in order. It has no history."""
    memory = base._strided.memory
    steps = zip(shape, strides, row_major(shape), strict=True)
    if prod(shape) != memory.size or any(n > 1 and own != dense for n, own, dense in steps):
        return View(base, shape, Strided(memory, offset, strides))
    if shape != memory.shape:
        memory = base._compute._backend.reshaped(memory, shape)
    return Array(base._compute, memory, base._contents)


def alias(array: Array) -> Array:
    """The same elements, with no history."""
    if isinstance(array, View):
        return View(array, array.shape, array._strided)
    return Array(array._compute, array._memory, array._contents)


def broadcast_strides(array: Array, shape: Shape) -> Strided:
    memory, offset, strides = array._strided
    own = array.shape
    if own != shape:
        kept = (stride if n > 1 else 0 for n, stride in zip(own, strides, strict=True))
        strides = (0,) * (len(shape) - len(own)) + tuple(kept)
    return Strided(memory, offset, strides)


def broadcast_to(array: Array, shape: Shape) -> Array:
    return view(array, shape, *broadcast_strides(array, shape)[1:])
