"""From what callers pass as weights and gradients to the checked operands of an update.

A label says what a value is in an error, such as "parameter 3".
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from .._array.array import Array, backend_of, describe, tensor_of, whole_tensor
from .._array.compute import Compute, backend_behind, compute_of, named_compute
from .._base.dtypes import DType, HostArray, is_real, is_trainable
from .._base.errors import Error, warn_once
from .._base.tensor import Shape, Tensor
from .._engine.backend import Backend
from .._engine.cpu import CPU
from .._engine.devices import device_name
from ._composite import as_operand

# How to see a framework's tensors as NumPy arrays. Its adapter says.
VIEWERS: dict[type, Callable[[Any], HostArray]] = {}

_ARRAY = attrgetter("array")


def _address(array: HostArray) -> int:
    return int(array.__array_interface__["data"][0])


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
    return first if _address(first) == _address(second) else None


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


def operand_of(array: Array) -> Any:
    """An update takes a Vulkan array as its tensor, and one on the CPU as its NumPy array."""
    return as_operand(whole_tensor(array))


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


def resident(values: Sequence[Any]) -> tuple[list[Tensor], list[object], list[bytes]] | None:
    """Their tensors, layouts and addresses, if all are whole arrays on Vulkan. It is quick."""
    try:
        tensors = [*map(tensor_of, values)]
        addresses = [x.storage.memory.addresses for x in tensors]
    except (AttributeError, Error):
        return None
    whole: list[object] = [x.layout for x in tensors if x.whole]
    return (tensors, whole, addresses) if len(whole) == len(tensors) else None


def layouts(backend: Backend, operands: Sequence[Any]) -> list[object]:
    """All that the checks below and a prepared update depend on."""
    ndarray = np.ndarray
    return [
        (x.shape, x.dtype, x.strides, x.flags.num)
        if type(x) is ndarray
        else x and x.storage.backend is backend and x.layout
        for x in operands
    ]


def _check_device(backend: Backend, operand: Any, label: str) -> None:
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
    _check_device(backend, weights, label)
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
    _check_device(backend, gradient, label)
    check_shape(gradient, weights, label)
    if not isinstance(gradient, np.ndarray) and not gradient.layout.type.is_shader_float:
        raise TypeError(
            f"{label} is {gradient.dtype}; on the device it must be float32, float16 or bfloat16"
        )
    if cleared:
        check_writable(gradient, f"clear_grad is on, but {label}")


def check_state(backend: Backend, state: Any, shape: Shape, dtype: DType, label: str) -> None:
    _check_device(backend, state, label)
    if state.shape != shape:
        raise ValueError(f"{label} has shape {state.shape}; for these weights it must be {shape}")
    if state.dtype != dtype:
        raise TypeError(f"{label} is {state.dtype}; for these weights it must be {dtype}")
    check_writable(state, label)


def check_capturable(operands: Sequence[Any]) -> None:
    if any(isinstance(operand, np.ndarray) for operand in operands):
        raise TypeError(
            "an update in a captured function needs device arrays, not NumPy arrays; move the "
            "model to the device"
        )


def note_changes(values: Sequence[Any]) -> None:
    """Of arrays or tensors. Floats have no bounds to forget."""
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
