"""The one tensor type: a storage, and a layout that says where the elements lie in it."""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from operator import mul
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .dtypes import FLOAT32, IOTA, DType, ElementType, HostArray
from .errors import Error

Shape = tuple[int, ...]


class Layout(NamedTuple):
    """Strides and the offset count elements. No stride is negative; one of 0 repeats an element."""

    shape: Shape
    strides: Shape
    offset: int
    type: ElementType
    size: int
    contiguous: bool  # in row-major order
    ndim: int

    @property
    def end(self) -> int:
        """The position after its last element."""
        return self.offset + extent(self.shape, self.strides) if self.size else 0

    def broadcast(self, shape: Shape) -> "Layout":
        strides = (0,) * (len(shape) - len(self.shape)) + self.strides
        return strided(shape, strides, self.offset, self.type)


@lru_cache(maxsize=4096)
def row_major(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from the first to the last, with those in the gaps."""
    return 1 + sum(map(mul, shape, strides)) - sum(strides)


@lru_cache(maxsize=4096)
def strided(shape: Shape, strides: Shape, offset: int, type_: ElementType) -> Layout:
    """An axis of length 1 gets a stride of 0, so that it broadcasts as it is."""
    own, dense_strides = (
        tuple([stride if n > 1 else 0 for n, stride in zip(shape, given, strict=True)])
        for given in (strides, row_major(shape))
    )
    size = prod(shape)
    contiguous = own == dense_strides or not size
    return Layout(shape, own, offset if size else 0, type_, size, contiguous, len(shape))


@lru_cache(maxsize=4096)
def dense(shape: Shape, type_: ElementType, offset: int = 0) -> Layout:
    return strided(shape, row_major(shape), offset, type_)


@lru_cache(maxsize=4096)
def permuted(layout: Layout, order: Shape) -> Layout:
    shape, strides = (tuple([own[i] for i in order]) for own in (layout.shape, layout.strides))
    return strided(shape, strides, layout.offset, layout.type)


@lru_cache(maxsize=4096)
def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(n in (1, wanted) for n, wanted in pairs)


def strided_view(values: HostArray, layout: Layout) -> HostArray:
    """The elements that a layout picks from contiguous host values."""
    size, data = values.itemsize, values.reshape(-1).view(np.uint8)
    strides = [stride * size for stride in layout.strides]
    return np.ndarray(layout.shape, values.dtype, data, layout.offset * size, strides)


class Bounds(NamedTuple):
    """Bounds on some integers. The lowest may be a marker, such as a label to ignore."""

    lowest: int
    next_lowest: int
    highest: int


def bounds_of(values: HostArray) -> Bounds | None:
    """Only for the types that indices usually have."""
    if values.dtype.kind != "i" or values.itemsize < 4 or not values.size:
        return None
    lowest, highest = int(values.min()), int(values.max())
    above = np.min(values, where=values > lowest, initial=max(0, highest)) if lowest < 0 else lowest
    return Bounds(lowest, int(above), highest)


NO_VALUES = "this array has no values: it was made in a captured call that did not finish"


class _Unallocated:
    """Takes the place of a storage's memory until an operation has written to it."""

    def __getattr__(self, name: str) -> NoReturn:
        raise Error(NO_VALUES)


UNALLOCATED = _Unallocated()


serial_numbers = itertools.count()  # They tell which storages are older than some event.


class Storage:
    """Bytes on one device, and what the host knows about them. All views of them share it."""

    __slots__ = (
        "__weakref__",
        "backend",
        "bounds",
        "maker",
        "memory",
        "nbytes",
        "saved",
        "serial_number",
        "version",
    )

    def __init__(self, backend: Any, nbytes: int, memory: Any = UNALLOCATED) -> None:
        self.backend, self.nbytes = backend, nbytes
        self.memory = memory  # a NumPy array, or an allocation of Vulkan's
        self.maker: Any = None  # the Compute that the program has made it with, if any
        self.serial_number = next(serial_numbers)
        self.version = 0  # counts changes in place, so that autograd notices them
        self.bounds: Bounds | None = None  # which let indices be checked without a read
        self.saved: list[Any] | None = None  # weak references to what autograd keeps of it

    def changed(self) -> None:
        self.version += 1
        self.bounds = None

    def __reduce__(self) -> str:
        raise TypeError("device memory cannot be copied or pickled this way")


class Tensor:
    """A view of a storage. It is `whole` if it sees all of that, in row-major order."""

    __slots__ = ("array", "layout", "storage", "whole")

    array: HostArray  # of a whole tensor on the CPU, once that has been asked for

    def __init__(self, storage: Storage, layout: Layout, whole: bool = True) -> None:
        self.storage, self.layout, self.whole = storage, layout, whole

    def at(self, layout: Layout) -> "Tensor":
        """Another view of the same storage."""
        whole = layout.contiguous and layout.size * layout.type.itemsize == self.storage.nbytes
        return Tensor(self.storage, layout, whole)

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def dtype(self) -> DType:
        return self.layout.type.dtype

    @property
    def nbytes(self) -> int:
        return self.layout.size * self.layout.type.itemsize


def empty(backend: Any, shape: Shape, type_: ElementType = FLOAT32) -> Tensor:
    """It gets its memory from the first operation that writes to it."""
    layout = dense(shape, type_)
    return Tensor(Storage(backend, layout.size * type_.itemsize), layout)


def iota(backend: Any, shape: Shape, strides: Shape, start: int = 0) -> Tensor:
    """An input that needs no memory. Each element is `start` plus its indices times the strides."""
    return Tensor(Storage(backend, 0), strided(shape, strides, start, IOTA), False)
