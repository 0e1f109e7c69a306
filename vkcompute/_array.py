"""Arrays that live on a device."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ._backend import WRITE_ALIGNMENT, Memory, Shape
from ._contents import Contents, extremes_of
from ._dtypes import DType, HostArray, is_real, is_trainable
from ._maths import Strided, row_major, strided_view
from ._operators import Operators, call
from ._tape import refuse_reading

if TYPE_CHECKING:
    from ._compute import Compute


PART_ELEMENTS = 2**20  # that move at a time, where a whole copy would be too much
_DLPACK_HOST = 1


def real_array(values: object, what: str) -> HostArray:
    array = np.asarray(values)
    if not is_real(array.dtype):
        raise TypeError(f"{what} must hold real numbers, not {array.dtype}")
    return array


def saved_array(values: Any, what: str) -> HostArray:
    """It may be a torch tensor, on a GPU or of a type that NumPy lacks."""
    if hasattr(values, "is_floating_point"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() == 2:
            values = values.float()
    return real_array(values, what)


def in_whole_blocks(parts: Iterable[HostArray], dtype: DType) -> Iterator[tuple[int, HostArray]]:
    """The same elements, cut where a partial write may start, each piece with its position."""
    start, left_over = 0, np.empty(0, dtype)
    for part in parts:
        with np.errstate(over="ignore"):
            values = np.concatenate([left_over, part.astype(dtype, copy=False).ravel()])
        if whole := len(values) - len(values) % WRITE_ALIGNMENT:
            yield start, values[:whole]
        start, left_over = start + whole, values[whole:]
    if len(left_over):
        yield start, left_over


class Array(Operators):
    """An array on a device, made by `Compute.array`, `Compute.zeros` or an operation.

    Its memory is freed with its last reference. With `requires_grad`, `backward()` adds its
    gradient to `grad`.
    """

    __slots__ = ("__weakref__", "_compute", "_contents", "_memory", "_node", "_requires_grad")

    def __init__(self, compute: Compute, memory: Memory, contents: Contents | None = None) -> None:
        self._compute = compute
        self._memory = memory
        self._contents = contents or Contents()
        self._grad = None
        self._node: Any = None  # where its gradient goes, if it is not a leaf itself
        self._requires_grad = False

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad or self._node is not None

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        if self._node is not None:
            raise ValueError("this array is the result of an operation; detach() it first")
        if required and not is_trainable(self.dtype):
            raise TypeError(f"an array of {self.dtype} has no gradient")
        self._requires_grad = bool(required)

    @property
    def _strided(self) -> Strided:
        return Strided(self._memory, 0, row_major(self._memory.shape))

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
        refuse_reading("an array")
        return self._compute._backend.read(self._memory).reshape(self.shape)

    def item(self) -> int | float:
        """The one number in the array."""
        if self.size != 1:
            raise TypeError(f"an array of shape {self.shape} is not one number")
        number: int | float = self.numpy().item()
        return number

    def backward(self, gradient: Any = None) -> None:
        """Add to the `grad` of all that this was computed from.

        `gradient` is that of this array. It may be left out for a single number.
        """
        call("_backward", "backward", self, gradient)

    def write(self, values: ArrayLike) -> None:
        """Replace the contents with values of the same shape, or with one number throughout."""
        array = real_array(values, "the values")
        if array.shape not in (self.shape, ()):
            raise ValueError(f"cannot write shape {array.shape} to an array of shape {self.shape}")
        if self.dtype.kind in "biu" and array.dtype.kind not in "biu" and array.size:
            raise TypeError(f"cannot write {array.dtype} values to an array of {self.dtype}")
        if self.dtype.kind in "iu" and (array.astype(self.dtype) != array).any():
            raise ValueError(f"the values are beyond the range of {self.dtype}")
        self._write(array)
        self._contents.changed()
        self._contents.extremes = extremes_of(array) if type(self) is Array else None

    def _write(self, values: HostArray) -> None:
        self._compute._backend.write(self._memory, np.broadcast_to(values, self.shape))

    def _parts(self) -> Iterator[tuple[int, HostArray]]:
        """The elements in flat pieces of bounded size, each with its position."""
        refuse_reading("an array")
        for start in range(0, self.size, PART_ELEMENTS):
            yield start, self._compute._backend.read(self._memory, start, start + PART_ELEMENTS)

    def _write_parts(self, parts: Iterable[HostArray]) -> None:
        """Replace the elements, in order, with those of pieces of any size."""
        self._contents.changed()
        for start, values in in_whole_blocks(parts, self.dtype):
            self._compute._backend.write(self._memory, values, start)

    def _copy_on(self, compute: Compute) -> Memory:
        (memory,) = compute._backend.zeros([(self.shape, self.dtype)])
        for start, values in self._parts():
            compute._backend.write(memory, values, start)
        return memory

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("a device array cannot be read without a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_HOST, 0

    def __dlpack__(self, **options: Any) -> Any:
        """Shares the memory if the host can see it. `copy=True` works on any device."""
        if options.get("copy"):
            return self.numpy().__dlpack__(**options)
        refuse_reading("an array")
        place = self._strided
        flat = self._compute._backend.host_view(place.memory)
        if flat is None:
            raise BufferError(
                f"the host cannot see the memory of {self}; use .numpy() or copy=True"
            )
        self._contents.extremes = None
        return strided_view(place._replace(memory=flat), self.shape).__dlpack__(**options)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a single number has no length")
        return self.shape[0]

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __copy__(self) -> Array:
        backend = self._compute._backend
        (memory,) = backend.zeros([(self.shape, self.dtype)])
        backend.copy(self._memory, memory)
        return Array(self._compute, memory)

    def __deepcopy__(self, memo: dict[int, Any]) -> Array:
        twin = memo[id(self)] = self.__copy__()
        twin._requires_grad = self._requires_grad
        twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce__(self) -> str:
        raise TypeError("a device array cannot be pickled; pickle its .numpy() instead")

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype}, device={self._compute.device!r})"
