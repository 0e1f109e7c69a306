"""Arrays that live on a device."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ._backend import Backend, Memory, Shape
from ._checks import values_to_write
from ._contents import Contents, extremes_of
from ._dtypes import DType, HostArray, is_trainable
from ._lazy import LazyModule
from ._maths import Strided, row_major, strided_view
from ._numerics.blocks import PART_ELEMENTS, in_whole_blocks
from ._operators import Operators
from ._tape import Tape, refuse_reading

if TYPE_CHECKING:
    from ._compute import Compute
    from .ops import _backward
else:
    _backward = LazyModule("ops._backward")


_DLPACK_HOST = 1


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
        _backward.backward(self, gradient)

    def write(self, values: ArrayLike) -> None:
        """Replace the contents with values of the same shape, or with one number throughout."""
        array = values_to_write(values, self.shape)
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

    def _copy_on(self, backend: Backend) -> Memory:
        (memory,) = backend.zeros([(self.shape, self.dtype)])
        for start, values in self._parts():
            backend.write(memory, values, start)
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
            return _exported(self.numpy(), options)
        refuse_reading("an array")
        place = self._strided
        flat = self._compute._backend.host_view(place.memory)
        if flat is None:
            raise BufferError(
                f"the host cannot share the memory of {self}; use .numpy() or copy=True"
            )
        self._contents.extremes = None
        return _exported(strided_view(place._replace(memory=flat), self.shape), options)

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
        memory = backend.empty(self.shape, self.dtype)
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


def _exported(values: HostArray, options: dict[str, Any]) -> Any:
    """A DLPack capsule that shares these values. Any copy has been made already."""
    if options.get("dl_device") not in (None, (_DLPACK_HOST, 0)):
        raise BufferError(f"DLPack can give an array only to the host, not {options['dl_device']}")
    options = {name: value for name, value in options.items() if name not in ("copy", "dl_device")}
    try:
        return values.__dlpack__(**options)
    except TypeError:
        # Before 2.1, NumPy makes only unversioned capsules, which all consumers take.
        options.pop("max_version", None)
        return values.__dlpack__(**options)


def prepare_move(values: Iterable[Any], compute: Compute) -> Callable[[], None]:
    """Copies the device arrays among the values. Calling the result switches them to the copies."""
    backend = compute._backend
    arrays = {id(a): a for a in values if isinstance(a, Array)}.values()
    moves = [(a, a._copy_on(backend)) for a in arrays if a._compute._backend is not backend]

    def finish() -> None:
        for array, memory in moves:
            array._compute, array._memory = compute, memory

    return finish


def fed_number(tape: Tape, compute: Compute, dtype: DType, supply: Callable[[], Any]) -> Array:
    """One number on the device, which is asked of `supply` before each replay."""
    number = Array(compute, tape.backend.upload(np.zeros((), dtype)))
    tape.before.append(lambda: number.write(supply()))
    return number
