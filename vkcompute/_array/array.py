"""Arrays and parameters. methods.py adds the methods that are operations."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._base.checks import values_to_write
from .._base.dtypes import DType, HostArray, is_trainable
from .._base.errors import Error
from .._base.slices import PART_ELEMENTS, in_whole_blocks
from .._base.tensor import Shape, Storage, Tensor, bounds_of
from .._engine.backend import Backend
from .._engine.trace import local
from .modes import mode, note_assignment, refuse_reading, versions

Axes = int | Sequence[int] | None
_DLPACK_HOST = 1
_MOST_PRINTED = 256


class Operators:
    """What arrays and parameters share."""

    __slots__ = ("_grad",)
    _grad: Any

    @property
    def grad(self) -> Any:
        """The gradient: None, or an array of the same shape, which `backward()` adds to."""
        versions.gradients += 1
        if (capture := mode.capture) is not None and capture.is_static:
            capture.note_gradient(self, is_read=True)
        return self._grad

    @grad.setter
    def grad(self, value: Any) -> None:
        versions.gradients += 1
        versions.operands += 1
        if mode.capture is not None:
            mode.capture.note_gradient(self, is_read=False)
        object.__setattr__(self, "_grad", value)

    if TYPE_CHECKING:

        def _binary(self, other: Any) -> Array: ...
        def _unary(self) -> Array: ...
        def _in_place(self, other: Any) -> Any: ...
        def _reduction(self, axis: Axes = None, *, keepdims: bool = False) -> Array: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _binary
        __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __matmul__ = __rmatmul__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = __and__ = __rand__ = __or__ = __ror__ = _binary
        __getitem__ = _binary
        __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __imatmul__ = _in_place
        __iand__ = __ior__ = __eq__ = __ne__ = _in_place
        __neg__ = __abs__ = __invert__ = detach = flatten = _unary
        sum = mean = max = min = argmax = _reduction

        def __setitem__(self, index: Any, values: Any) -> None: ...
        def var(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Array: ...
        def reshape(self, *shape: Any) -> Array: ...
        def transpose(self, *axes: Any) -> Array: ...
        def swapaxes(self, first: int, second: int) -> Array: ...
        def squeeze(self, axis: Axes = None) -> Array: ...
        def astype(self, dtype: Any) -> Array: ...
        @property
        def T(self) -> Array: ...


class Array(Operators):
    """An array on a device, made by `Compute.array`, `Compute.zeros` or an operation.

    Its memory is freed with its last reference. With `requires_grad`, `backward()` adds its
    gradient to `grad`.
    """

    __slots__ = ("__weakref__", "_base", "_base_node", "_node", "_requires_grad", "_tensor")

    _tensor: Tensor
    _requires_grad: bool
    # The rest is autograd's. A view follows its base, whose node changes when it is written to.
    _node: Any
    _base: Array | None
    _base_node: Any

    def __init__(self, *arguments: Any) -> None:
        raise TypeError("make an array with Compute.array")

    @property
    def requires_grad(self) -> bool:
        follows = self._base is not None and self._base._node is not self._base_node
        return self._requires_grad or self._node is not None or follows

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        if self.requires_grad and not self._requires_grad:
            raise ValueError("this array is the result of an operation; detach() it first")
        if required and not is_trainable(self.dtype):
            raise TypeError(f"an array of {self.dtype} has no gradient")
        if mode.capture is None and bool(required) != self._requires_grad:
            versions.assignments += 1
        self._requires_grad = bool(required)
        self._base = None if required else self._base

    # These are read all the time, and so run no Python.
    shape = cast(Shape, property(attrgetter("_tensor.layout.shape")))
    dtype = cast(DType, property(attrgetter("_tensor.layout.type.dtype")))
    ndim = cast(int, property(attrgetter("_tensor.layout.ndim")))
    size = cast(int, property(attrgetter("_tensor.layout.size")))

    @property
    def nbytes(self) -> int:
        return self._tensor.nbytes

    def numpy(self, out: HostArray | None = None) -> HostArray:
        """Wait for the work queued on this array, and return a copy of it.

        With `out`, the copy goes into that NumPy array, which is quicker than into a new one.
        """
        refuse_reading("an array")
        if out is None:
            return backend_of(self).download(self._tensor)
        _check_out(out, self)
        backend_of(self).download(self._tensor, np.asarray(out))  # It may be a subclass.
        return out

    def item(self) -> int | float:
        """The one number in the array."""
        if self.size != 1:
            raise TypeError(f"an array of shape {self.shape} is not one number")
        number: int | float = self.numpy().item()
        return number

    def tolist(self) -> Any:
        """The values as nested lists of Python's numbers."""
        return self.numpy().tolist()

    if TYPE_CHECKING:

        def backward(self, gradient: Any = None) -> None: ...
        def __copy__(self) -> Array: ...

    def write(self, values: ArrayLike) -> None:
        """Replace the contents with values of the same shape, or with one number throughout."""
        array = storable(values_to_write(values, self.shape), self.dtype)
        tensor, backend = self._tensor, backend_of(self)
        refuse_repeats(tensor)
        at_once = tensor.whole and backend.current_trace() is None
        if mode.checkpoint is not None:
            mode.checkpoint.note_write(tensor)
        try:
            if at_once:
                backend.write(tensor, np.broadcast_to(array, self.shape))
            else:
                backend.copy(backend.upload(array, tensor.layout.type), tensor)
        finally:  # It may be queued even so.
            tensor.storage.changed()
        tensor.storage.bounds = bounds_of(array) if at_once and self.dtype.kind == "i" else None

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
        shared = backend_of(self).share(self._tensor)
        if shared is None:
            raise BufferError(
                f"the host cannot share the memory of {describe(self)}; use .numpy() or copy=True"
            )
        self._tensor.storage.bounds = None
        return _exported(shared, options)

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

    def __deepcopy__(self, memo: dict[int, Any]) -> Array:
        twin = memo[id(self)] = wrap(backend_of(self).copy(self._tensor))
        twin._requires_grad = self._requires_grad
        twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce__(self) -> str:
        raise TypeError("a device array cannot be pickled; pickle its .numpy() instead")

    def __repr__(self) -> str:
        """A small array shows its values, and so waits for the device."""
        if self.size <= _MOST_PRINTED:
            with suppress(Error):  # such as in a capture, or after the loss of the device
                values = np.array2string(self.numpy(), separator=", ", prefix="Array(")
                return describe(self).replace("(", f"({values}, ", 1)
        return describe(self)


class Parameter(Operators):
    """Weights and their gradient. `data` is a NumPy or device array, and is not copied.

    It works in operations like an array, and `backward()` adds to its `grad` unless
    `requires_grad` is off.

    Entries where `mask` is 0 are frozen. An optimizer copies the mask when it takes the
    parameter; to change it after that, use `Optimizer.set_mask`.
    """

    _mask: Any = None
    requires_grad = True
    # Pickles have it under another name.
    data: Any = property(attrgetter("_data"), lambda self, data: vars(self).update(_data=data))

    def __init__(self, data: Any, mask: Any = None, *, requires_grad: bool = True) -> None:
        if mode.capture is not None:
            mode.capture.made_inside.add(id(self))
        vars(self).update(_data=data, _mask=mask, requires_grad=requires_grad)
        self._grad = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("grad", "_grad") and getattr(self, name, self) is not value:
            note_assignment(self, name)
            versions.operands += 1
        object.__setattr__(self, name, value)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return vars(self), {"_grad": self.grad}  # A static function must see that it is in use.

    @property
    def mask(self) -> Any:
        return self._mask

    @property
    def shape(self) -> Shape:
        return tuple(self.data.shape)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.data.nbytes)

    def numpy(self, out: HostArray | None = None) -> HostArray:
        """A copy of the weights, in `out` if that is given."""
        data = self.data
        if isinstance(data, Array):
            return data.numpy(out)
        if out is None:
            return np.array(data)
        _check_out(out, data := np.asarray(data))
        out[...] = data
        return out

    def item(self) -> Any:
        """Its one weight."""
        return self.data.item()

    def tolist(self) -> Any:
        """The weights as nested lists of Python's numbers."""
        return self.data.tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.array(self.data, dtype) if copy else np.asarray(self.data, dtype)

    def __repr__(self) -> str:
        return f"Parameter({self.data!r})"


def _check_out(out: Any, source: Any) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    if out.shape != source.shape:
        raise ValueError(f"out has shape {out.shape}, and the array has {source.shape}")
    if out.dtype != source.dtype:
        raise TypeError(f"out is {out.dtype}, and the array is {source.dtype}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")


def wrap(tensor: Tensor) -> Array:
    """An array with no history."""
    array = object.__new__(Array)
    array._tensor, array._requires_grad = tensor, False
    array._grad = array._node = array._base = array._base_node = None
    return array


tensor_of: Callable[[Array], Tensor] = attrgetter("_tensor")
backend_of: Callable[[Array], Backend] = attrgetter("_tensor.storage.backend")

gradient_of: Callable[[Operators], Any] = attrgetter("_grad")  # unseen by static functions


def describe(array: Array) -> str:
    return f"Array(shape={array.shape}, dtype={array.dtype}, device={backend_of(array).label!r})"


def whole_tensor(array: Array) -> Tensor:
    """For kernels and optimizers, which take no strides."""
    if not array._tensor.whole:
        raise TypeError(
            f"{describe(array)} is a transposed or sliced view; use its row-major copy, "
            "x.astype(x.dtype)"
        )
    return array._tensor


def refuse_repeats(target: Tensor) -> None:
    if (
        any(n > 1 and not stride for n, stride in zip(*target.layout[:2], strict=True))
        and target.size
    ):
        raise ValueError("cannot write to a broadcast view, whose elements share memory")


def storable(values: HostArray, dtype: DType) -> HostArray:
    if dtype.kind in "biu" and values.dtype.kind not in "biu" and values.size:
        raise TypeError(f"cannot write {values.dtype} values to an array of {dtype}")
    if dtype.kind in "iu" and (values.astype(dtype) != values).any():
        raise ValueError(f"the values are beyond the range of {dtype}")
    return values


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


def read_parts(array: Array) -> Iterator[tuple[int, HostArray]]:
    """All of its storage in flat pieces of bounded size, each with its position."""
    refuse_reading("an array")
    size = array._tensor.storage.nbytes // array.dtype.itemsize
    for start in range(0, size, PART_ELEMENTS):
        part = np.empty(min(PART_ELEMENTS, size - start), array.dtype)
        yield start, backend_of(array).read(array._tensor, part, start)


def write_parts(array: Array, parts: Iterable[HostArray]) -> None:
    """Replaces the elements, in order, with those of pieces of any size."""
    if local.trace is not None:
        raise Error("state cannot be loaded inside a captured function")
    whole_tensor(array).storage.changed()
    for start, values in in_whole_blocks(parts, array.dtype):
        backend_of(array).write(array._tensor, values, start)


def switch_storages(arrays: Sequence[Array], new: Mapping[Storage, Storage]) -> None:
    versions.assignments += 1
    versions.operands += 1
    for array in (*arrays, *[x._base for x in arrays if x._base is not None]):
        old = array._tensor
        array._tensor = Tensor(new.get(old.storage, old.storage), old.layout, old.whole)
