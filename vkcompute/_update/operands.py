"""From what callers pass as weights and gradients to the checked operands of an update.

A label says what a value is in an error, such as "parameter 3".
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from .._array.array import Array, backend_of, describe, tensor_of, whole_tensor
from .._array.compute import Compute, backend_behind, compute_of, named_compute
from .._base.dtypes import HostArray, is_real, is_trainable
from .._base.errors import Error, warn_once
from .._base.tensor import Tensor
from .._engine.backend import Backend
from .._engine.cpu import CPU, host_array
from .._engine.devices import device_name

# How to see a framework's tensors as NumPy arrays. Its adapter says.
VIEWERS: dict[type, Callable[[Any], HostArray]] = {}

_ARRAY, _STORAGE, _BACKEND = attrgetter("array"), attrgetter("storage"), attrgetter("backend")
_LAYOUT, _IS_WHOLE = attrgetter("layout"), attrgetter("whole")
_ADDRESSES = attrgetter("memory.addresses")
_FOREIGN = 0  # The owner of memory that NumPy did not allocate, which could be anyone's.


def _view(value: Any) -> HostArray | None:
    """The value's own memory as a plain ndarray, if it will share it."""
    for kind, view in VIEWERS.items():
        if isinstance(value, kind):
            return view(value)
    if isinstance(value, np.ndarray | memoryview):
        return np.asarray(value)
    if isinstance(value, list | tuple | int | float | np.generic):
        return None
    first, second = np.asarray(value), np.asarray(value)
    return first if first.ctypes.data == second.ctypes.data else None


def _as_weights(value: Any, label: str) -> HostArray:
    try:
        array = _view(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{label} cannot be viewed as a NumPy array: {error}") from error
    if array is None:
        raise TypeError(
            f"{label} is of type {type(value).__name__}, which cannot be updated in place; "
            "use a NumPy or device array"
        )
    return array


def _as_gradient(value: Any, label: str) -> HostArray:
    try:
        array = _view(value)
        if array is None:
            array = np.array(value)
            array.flags.writeable = False  # Clearing a copy would not clear the gradient.
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"the gradient of {label} is not an array: {error}") from error
    return array


def as_operand(tensor: Tensor) -> Any:
    """An update takes a tensor on Vulkan as it is, and one on the CPU as its NumPy array."""
    return host_array(tensor) if tensor.storage.backend is CPU else tensor


def operand_of(array: Array | None) -> Any:
    return None if array is None else as_operand(whole_tensor(array))


def _operands(
    values: Sequence[Any], labels: Sequence[str], convert: Callable[[Any, str], HostArray]
) -> list[Any]:
    ndarray = np.ndarray
    if values and type(values[0]) is Array and backend_of(values[0]) is CPU:
        with suppress(AttributeError):
            return [*map(_ARRAY, map(tensor_of, values))]
    return [
        v if type(v) is ndarray else operand_of(v) if isinstance(v, Array) else convert(v, label)
        for v, label in zip(values, labels, strict=True)
    ]


def weight_operands(values: Sequence[Any], labels: Sequence[str]) -> list[Any]:
    return _operands(values, labels, _as_weights)


def gradient_operands(values: Sequence[Any], labels: Sequence[str]) -> list[Any]:
    return _operands(values, labels, _as_gradient)


def resident(
    backend: Backend, values: Sequence[Any]
) -> tuple[list[Tensor], list[object], list[bytes]] | None:
    """Their tensors, layouts and addresses, if all are whole, distinct arrays on a Vulkan device.

    Its loops run in C, since a training loop asks at every step.
    """
    try:
        tensors = [*map(tensor_of, values)]
        storages = [*map(_STORAGE, tensors)]
        addresses = [*map(_ADDRESSES, storages)]
    except (AttributeError, Error):
        return None
    are_apart = len({*storages}) == len(storages) and {*map(_BACKEND, storages)} == {backend}
    if not (are_apart and all(map(_IS_WHOLE, tensors))):
        return None
    return tensors, [*map(_LAYOUT, tensors)], addresses


def layouts(backend: Backend, operands: Sequence[Any]) -> list[object]:
    """All that the checks below and a prepared update depend on."""
    ndarray = np.ndarray
    return [
        (x.shape, x.dtype, x.strides, x.flags.num)
        if type(x) is ndarray
        else x and x.storage.backend is backend and x.layout
        for x in operands
    ]


def check_device(backend: Backend, operand: Any, label: str) -> None:
    if not (isinstance(operand, np.ndarray) or operand.storage.backend is backend):
        device = "the CPU" if backend.info is None else backend.info.name
        raise ValueError(f"{label} is on another device; this update runs on {device}")


def check_writable(operand: Any, label: str) -> None:
    if isinstance(operand, np.ndarray):
        if not operand.flags.writeable:
            raise ValueError(f"{label} is read-only")
        axes = zip(operand.shape, operand.strides, strict=True)
        if operand.size and any(length > 1 and stride == 0 for length, stride in axes):
            raise ValueError(f"{label} is a broadcast view, whose elements share memory")


def check_type(backend: Backend, weights: Any, label: str) -> None:
    if not is_trainable(weights.dtype):
        raise TypeError(
            f"{label} is {weights.dtype}; it must be float32, float16, bfloat16 or float64"
        )
    if backend.name == "vulkan" and weights.dtype.itemsize == 8:
        raise TypeError(
            f"{label} is float64, which is not updated on Vulkan; convert it to float32, or use "
            "device='cpu'"
        )


def check_weights(backend: Backend, weights: Any, label: str) -> None:
    check_type(backend, weights, label)
    check_device(backend, weights, label)
    check_writable(weights, label)


def check_shape(operand: Any, weights: Any, label: str) -> None:
    if operand.shape != weights.shape:
        raise ValueError(f"{label} has shape {operand.shape}, and the weights have {weights.shape}")


def check_gradient(
    backend: Backend, gradient: Any, weights: Any, label: str, cleared: bool
) -> None:
    label = f"the gradient of {label}"
    if not is_real(gradient.dtype):
        raise TypeError(f"{label} must be a dense array of real numbers, not of {gradient.dtype}")
    check_device(backend, gradient, label)
    check_shape(gradient, weights, label)
    if not isinstance(gradient, np.ndarray) and not gradient.layout.type.is_shader_float:
        raise TypeError(
            f"{label} is {gradient.dtype}; on the device it must be float32, float16 or bfloat16"
        )
    if cleared:
        check_writable(gradient, f"clear_grad is on, but {label}")


def check_capturable(operands: Sequence[Any]) -> None:
    if any(isinstance(operand, np.ndarray) for operand in operands):
        raise TypeError(
            "an update in a captured function needs device arrays, not NumPy arrays; move the "
            "model to the device"
        )


def note_changes(values: Iterable[Any]) -> None:
    """Raises the versions of changed arrays or tensors. Floats have no bounds to forget."""
    for value in values:
        if type(value) is Tensor:
            value.storage.version += 1
        elif type(value) is Array:
            tensor_of(value).storage.version += 1


def set_aside(backend: Backend, gradient: Any) -> Any:
    return gradient.copy() if isinstance(gradient, np.ndarray) else backend.copy(gradient)


def clear(gradient: Any) -> None:
    if isinstance(gradient, np.ndarray):
        gradient[...] = 0
    else:
        gradient.storage.backend.fill([gradient])


def compute_for(values: Sequence[Any], dtypes: Sequence[Any], device: Any) -> Compute:
    """Device arrays among the values decide. `dtypes` are those of the weights."""
    first = next((value for value in values if isinstance(value, Array)), None)
    if first is not None:
        return _unless_elsewhere(first, device)
    if (
        not isinstance(device, Compute)
        and device_name(device, default="auto") == "auto"
        and any(dtype.name == "float64" for dtype in set(dtypes))
    ):
        warn_once("vkcompute updates float64 weights on the CPU. Use float32 to run on Vulkan.")
        return Compute("cpu")
    return named_compute(device)


def _unless_elsewhere(array: Array, device: Any) -> Compute:
    own = backend_of(array)
    if isinstance(device, Compute) or (
        device is not None and device_name(device, default="") not in ("auto", own.name)
    ):
        wanted = named_compute(device)
        if backend_behind(wanted) is not own:
            raise ValueError(
                f"device {wanted.device!r} was asked for, but {describe(array)} is elsewhere"
            )
        return wanted
    return compute_of(array)


def _owner(array: HostArray) -> int:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return id(array) if array.base is None else _FOREIGN


def plainly_apart(operands: Sequence[Any]) -> bool:
    """A quick proof that no two share memory. False only means that they might."""
    owners = {
        id(x.storage) if type(x) is Tensor else id(x) if x.base is None else _owner(x)
        for x in operands
    }
    return len(owners) == len(operands) and _FOREIGN not in owners


def _place(memory: Any) -> tuple[Any, ...]:
    """A device tensor is whole here, so it overlaps only another of the same storage."""
    if not isinstance(memory, np.ndarray):
        return (id(memory.storage),)
    return memory.__array_interface__["data"][0], memory.shape, memory.strides, memory.itemsize


def _bounds(place: tuple[Any, ...]) -> tuple[int, int]:
    address, shape, strides, itemsize = place
    extents = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    low = address + sum(extent for extent in extents if extent < 0)
    return low, low + sum(map(abs, extents)) + itemsize


def _overlaps(memories: Sequence[Any], places: Sequence[tuple[Any, ...]]) -> Iterator[list[int]]:
    """Sets of indices, in ascending order, whose memory overlaps."""
    alike = defaultdict(list)
    for index, place in enumerate(places):
        if memories[index].size:
            alike[place].append(index)
    yield from (indices for indices in alike.values() if len(indices) > 1)
    extents = sorted((*_bounds(place), alike[place]) for place in alike if len(place) > 1)
    reaching: list[tuple[int, list[int]]] = []
    for low, high, indices in extents:
        reaching = [(end, others) for end, others in reaching if end > low]
        for _, others in reaching:
            if np.shares_memory(memories[indices[0]], memories[others[0]]):
                yield sorted(indices + others)
        reaching.append((high, indices))


class Overlaps:
    """Remembers its last answer, since a training loop asks the same thing at every step."""

    def __init__(self) -> None:
        self._question: object = None
        self._answer: list[int] = []

    def aliased_gradients(
        self,
        targets: Sequence[Any],
        labels: Sequence[str],
        gradients: Sequence[Any] = (),
        cleared: Sequence[bool] = (),
    ) -> list[int]:
        """The gradients that the update would overwrite while it still needs them.

        `targets` are the arrays that it updates; any overlap among them is an error.
        """
        memories = [*targets, *gradients]
        if plainly_apart(memories):
            return []
        places = [_place(memory) for memory in memories]
        if self._question != (places, cleared):
            aliased: set[int] = set()
            for indices in _overlaps(memories, places):
                shared = [labels[i] for i in indices if i < len(targets)]
                readers = [i - len(targets) for i in indices[len(shared) :]]
                clearing = any(cleared[i] for i in readers)
                if len(shared) > 1:
                    raise ValueError(f"{shared[0]} and {shared[1]} share memory")
                if shared and clearing:
                    raise ValueError(f"clear_grad is on, but a gradient is part of {shared[0]}")
                if shared or clearing:
                    aliased.update(readers)
            self._question, self._answer = (places, cleared), sorted(aliased)
        return self._answer


def _extent(memory: Any) -> tuple[int, int]:
    place = _place(memory)
    return _bounds(place) if len(place) > 1 else (place[0], place[0] + 1)


class Extents:
    """Where a growing list of tensors lies, to find the few that a new one may overlap."""

    def __init__(self) -> None:
        # Ranges that are apart and in order, each with the indices of the tensors in it.
        self._lows: list[int] = []
        self._highs: list[int] = []
        self._members: list[list[int]] = []
        self.count = 0

    def _touched(self, low: int, high: int) -> slice:
        return slice(bisect_right(self._highs, low), bisect_left(self._lows, high))

    def near(self, memory: Any) -> list[int]:
        touched = self._members[self._touched(*_extent(memory))] if memory.size else []
        return [index for members in touched for index in members]

    def append(self, memory: Any) -> None:
        if memory.size:
            low, high = _extent(memory)
            touched = self._touched(low, high)
            self._members[touched] = [[*self.near(memory), self.count]]
            self._lows[touched] = [min([low, *self._lows[touched]])]
            self._highs[touched] = [max([high, *self._highs[touched]])]
        self.count += 1
