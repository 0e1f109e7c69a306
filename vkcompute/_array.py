"""Arrays that live on a device."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ._backend import WRITE_ALIGNMENT, Memory, Shape
from ._dtypes import DType, HostArray, is_real

if TYPE_CHECKING:
    from ._compute import Compute


_PART_ELEMENTS = 2**20


def real_array(values: object, what: str) -> HostArray:
    array = np.asarray(values)
    if not is_real(array.dtype):
        raise TypeError(f"{what} must hold real numbers, not {array.dtype}")
    return array


class Array:
    """A row-major array on a device, made by `Compute.array` or `Compute.zeros`.

    Its memory is freed with its last reference. When it serves as a parameter, `grad` holds its
    gradient.
    """

    __slots__ = ("__weakref__", "_compute", "_memory", "grad")

    def __init__(self, compute: Compute, memory: Memory) -> None:
        self._compute = compute
        self._memory = memory
        self.grad: Any = None

    @property
    def shape(self) -> Shape:
        return tuple(self._memory.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = self._memory.dtype
        return dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(self._memory.size)

    @property
    def nbytes(self) -> int:
        return int(self._memory.nbytes)

    def numpy(self) -> HostArray:
        """Wait for the work queued on this array, and return a copy of it."""
        return self._compute._backend.read(self._memory).reshape(self.shape)

    def write(self, values: ArrayLike) -> None:
        """Replace the contents with values of the same shape, or with one number throughout."""
        array = real_array(values, "the values")
        if array.shape not in (self.shape, ()):
            raise ValueError(f"cannot write shape {array.shape} to an array of shape {self.shape}")
        if self.dtype.kind in "biu" and array.dtype.kind not in "biu" and array.size:
            raise TypeError(f"cannot write {array.dtype} values to an array of {self.dtype}")
        if self.dtype.kind in "iu" and (array.astype(self.dtype) != array).any():
            raise ValueError(f"the values are beyond the range of {self.dtype}")
        self._compute._backend.write(self._memory, np.broadcast_to(array, self.shape))

    def _parts(self) -> Iterator[tuple[int, HostArray]]:
        """The elements in flat pieces of bounded size, each with its position."""
        for start in range(0, self.size, _PART_ELEMENTS):
            yield start, self._compute._backend.read(self._memory, start, start + _PART_ELEMENTS)

    def _write_parts(self, parts: Iterable[HostArray]) -> None:
        """Replace the elements, in order, with those of pieces of any size."""
        backend, start, left_over = self._compute._backend, 0, np.empty(0, self.dtype)
        with np.errstate(over="ignore"):
            for part in parts:
                values = np.concatenate([left_over, part.astype(self.dtype, copy=False).ravel()])
                whole = len(values) - len(values) % WRITE_ALIGNMENT
                backend.write(self._memory, values[:whole], start)
                start, left_over = start + whole, values[whole:]
        backend.write(self._memory, left_over, start)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("a device array cannot be read without a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __float__(self) -> float:
        if self.size != 1:
            raise TypeError(f"an array of shape {self.shape} is not one number")
        return float(self.numpy().item())

    def __bool__(self) -> bool:
        return bool(float(self))

    def __copy__(self) -> Array:
        backend = self._compute._backend
        (memory,) = backend.zeros([(self.shape, self.dtype)])
        backend.copy(self._memory, memory)
        return Array(self._compute, memory)

    def __deepcopy__(self, memo: dict[int, Any]) -> Array:
        twin = memo[id(self)] = self.__copy__()
        twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce__(self) -> str:
        raise TypeError("a device array cannot be pickled; pickle its .numpy() instead")

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype}, device={self._compute.device!r})"
