"""From what callers pass as weights and gradients to checked memory.

A label says what a value is in an error, such as "parameter 3".
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._array import Array
from .._backend import Backend, Memory, Shape
from .._dtypes import DType, HostArray, is_real, is_trainable, shader_format

# How to see a framework's tensors as NumPy arrays. Its adapter says.
VIEWERS: dict[type, Callable[[Any], HostArray]] = {}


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


def _memories(
    values: Sequence[Any], labels: Sequence[str], convert: Callable[[Any, str], HostArray]
) -> list[Memory]:
    ndarray = np.ndarray
    return [
        v if type(v) is ndarray else v._memory if isinstance(v, Array) else convert(v, label)
        for v, label in zip(values, labels, strict=True)
    ]


def weight_memories(values: Sequence[Any], labels: Sequence[str]) -> list[Memory]:
    return _memories(values, labels, _as_weights)


def gradient_memories(values: Sequence[Any], labels: Sequence[str]) -> list[Memory]:
    return _memories(values, labels, _as_gradient)


def layouts(memories: Sequence[Memory]) -> list[object]:
    """All that the checks below and a prepared update depend on."""
    ndarray = np.ndarray
    return [
        (m.shape, m.dtype, m.strides, m.flags.num) if type(m) is ndarray else m.layout
        for m in memories
    ]


def _check_device(backend: Backend, memory: Memory, label: str) -> None:
    if not (isinstance(memory, np.ndarray) or backend.owns(memory)):
        device = "the CPU" if backend.info is None else backend.info.name
        raise ValueError(f"{label} is on another device; this update runs on {device}")


def check_writable(memory: Memory, label: str) -> None:
    if isinstance(memory, np.ndarray):
        if not memory.flags.writeable:
            raise ValueError(f"{label} is read-only")
        axes = zip(memory.shape, memory.strides, strict=True)
        if memory.size and any(length > 1 and stride == 0 for length, stride in axes):
            raise ValueError(f"{label} is a broadcast view, whose elements share memory")


def check_type(backend: Backend, weights: Memory, label: str) -> None:
    if not is_trainable(weights.dtype):
        raise TypeError(
            f"{label} is {weights.dtype}; it must be float32, float16, bfloat16 or float64"
        )
    if backend.name == "vulkan" and weights.dtype.itemsize == 8:
        raise TypeError(
            f"{label} is float64, which is not updated on Vulkan; convert it to float32, or use "
            "device='cpu'"
        )


def check_weights(backend: Backend, weights: Memory, label: str) -> None:
    check_type(backend, weights, label)
    _check_device(backend, weights, label)
    check_writable(weights, label)


def check_shape(memory: Memory, weights: Memory, label: str) -> None:
    if memory.shape != weights.shape:
        raise ValueError(f"{label} has shape {memory.shape}, and the weights have {weights.shape}")


def check_gradient(
    backend: Backend, gradient: Memory, weights: Memory, label: str, cleared: bool
) -> None:
    label = f"the gradient of {label}"
    if not is_real(gradient.dtype):
        raise TypeError(f"{label} must be a dense array of real numbers, not of {gradient.dtype}")
    _check_device(backend, gradient, label)
    check_shape(gradient, weights, label)
    if not isinstance(gradient, np.ndarray) and shader_format(gradient.dtype) is None:
        raise TypeError(
            f"{label} is {gradient.dtype}; on the device it must be float32, float16 or bfloat16"
        )
    if cleared:
        check_writable(gradient, f"clear_grad is on, but {label}")


def check_state(backend: Backend, state: Memory, shape: Shape, dtype: DType, label: str) -> None:
    _check_device(backend, state, label)
    if state.shape != shape:
        raise ValueError(f"{label} has shape {state.shape}; for these weights it must be {shape}")
    if state.dtype != dtype:
        raise TypeError(f"{label} is {state.dtype}; for these weights it must be {dtype}")
    check_writable(state, label)


def check_capturable(memories: Sequence[Memory]) -> None:
    if any(isinstance(memory, np.ndarray) for memory in memories):
        raise TypeError(
            "an update in a captured function needs device arrays, not NumPy arrays; move the "
            "model to the device"
        )


def note_changes(values: Sequence[Any]) -> None:
    for value in values:
        if isinstance(value, Array):
            value._contents.changed()


def set_aside(backend: Backend, gradient: Memory) -> Memory:
    if isinstance(gradient, np.ndarray):
        return gradient.copy()
    spare = backend.empty(gradient.shape, gradient.dtype)
    backend.copy(gradient, spare)
    return spare


def clear(backend: Backend, gradient: Memory) -> None:
    if isinstance(gradient, np.ndarray):
        gradient[...] = 0
    else:
        backend.fill([gradient], 0)
