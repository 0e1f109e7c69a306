"""A user's own compute shader."""

from __future__ import annotations

import operator
import os
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ._array import Array
from ._checks import integers

if TYPE_CHECKING:
    from ._shaders.reflection import Buffer, PushConstant, Shader
    from .vulkan.backend import VulkanBackend

KernelSource = str | os.PathLike[str]

_PLAIN_FORMATS = {"f4": "=f", "i4": "=i", "u4": "=I"}


def _load(source: KernelSource) -> Shader:
    from pathlib import Path

    from ._shaders.compiler import Source
    from ._shaders.disk_cache import compile_cached
    from ._shaders.reflection import reflect

    if isinstance(source, str) and any(mark in source for mark in "\n{"):
        glsl = Source(source.removeprefix("\ufeff").encode())
    elif not isinstance(source, str | os.PathLike):
        raise TypeError(f"a kernel is GLSL text or a path, not {type(source).__name__}")
    elif Path(source).suffix.lower() == ".spv":
        return reflect(Path(source).read_bytes(), os.fspath(source))
    else:
        glsl = Source.from_file(Path(source))
    return reflect(compile_cached(glsl), glsl.name)


class Kernel:
    """A compute shader on one device, made by `Compute.kernel`.

    Call it with one array for each buffer, in binding order, the number of workgroups, and its
    push constants by name. The call is queued; reading an array waits for it.
    """

    def __init__(self, backend: VulkanBackend, source: KernelSource) -> None:
        self._backend = backend
        self._shader = _load(source)
        self._constant_names = [constant.name for constant in self._shader.push_constants]
        if "groups" in self._constant_names:
            raise ValueError("a push constant cannot be called `groups`; the call uses that name")
        self._pipeline = backend.load_kernel(self._shader)

    def __call__(self, /, *arrays: Array, groups: int | Sequence[int], **constants: Any) -> None:
        buffers = self._shader.buffers
        if len(arrays) != len(buffers):
            names = ", ".join(buffer.name for buffer in buffers)
            raise TypeError(f"the kernel takes {len(buffers)} arrays ({names}), not {len(arrays)}")
        counts, push = self._workgroups(groups), self._pack(constants)
        for buffer, array in zip(buffers, arrays, strict=True):
            self._check_type(buffer, array)
        if 0 not in counts:
            for buffer, array in zip(buffers, arrays, strict=True):
                self._check_size(buffer, array)
            self._backend.dispatch(self._pipeline, [a._memory for a in arrays], counts, push)
            for buffer, array in zip(buffers, arrays, strict=True):
                if buffer.written:
                    array._contents.changed()

    def __repr__(self) -> str:
        names = [buffer.name for buffer in self._shader.buffers]
        keywords = [f"{name}=" for name in ("groups", *self._constant_names)]
        return f"Kernel({', '.join(names + keywords)})"

    def _workgroups(self, groups: Any) -> tuple[int, ...]:
        counts = integers("groups", groups)
        if not 1 <= len(counts) <= 3 or min(counts) < 0:
            raise ValueError(f"groups must be one to three counts, none negative, not {groups!r}")
        counts = (*counts, 1, 1)[:3]
        limit = self._backend.device.limits.workgroup_count
        if any(map(operator.gt, counts, limit)):
            raise ValueError(
                f"groups={counts} exceeds this device's limit of {limit}; use another axis, or "
                "give each invocation more work"
            )
        return counts

    def _check_type(self, buffer: Buffer, array: object) -> None:
        if not isinstance(array, Array):
            raise TypeError(
                f"buffer {buffer.name} needs a device array from Compute.array(), "
                f"not {type(array).__name__}"
            )
        if not self._backend.owns(array._memory):
            raise ValueError(f"buffer {buffer.name} got {array}, which is on another device")
        if buffer.scalar is None or array.dtype == buffer.scalar:
            return
        # An unsigned buffer takes the bits of any type that is no wider, as packed formats need.
        if buffer.scalar[0] != "u" or array.dtype.itemsize > np.dtype(buffer.scalar).itemsize:
            raise TypeError(
                f"buffer {buffer.name} holds {np.dtype(buffer.scalar)}, not {array.dtype}"
            )

    def _check_size(self, buffer: Buffer, array: Array) -> None:
        least, most = max(buffer.min_bytes, 1), self._backend.largest_binding
        if buffer.uniform:
            most = min(most, self._backend.device.limits.uniform_range)
        if not least <= array.nbytes <= most:
            raise ValueError(
                f"buffer {buffer.name} takes from {least:,} to {most:,} bytes on this device, "
                f"and the array has {array.nbytes:,}"
            )

    def _pack(self, constants: dict[str, Any]) -> bytes:
        expected = self._constant_names
        if unknown := [name for name in constants if name not in expected]:
            raise TypeError(f"the kernel has no push constant {unknown[0]!r}; it has {expected}")
        if missing := [name for name in expected if name not in constants]:
            raise TypeError(f"the kernel needs a value for the push constants {missing}")
        data = bytearray(self._shader.push_bytes)
        for constant in self._shader.push_constants:
            _put(data, constant, constants[constant.name])
        return bytes(data)


def _put(data: bytearray, constant: PushConstant, value: object) -> None:
    if not constant.shape and type(value) in (int, float) and constant.scalar in _PLAIN_FORMATS:
        try:
            return struct.pack_into(_PLAIN_FORMATS[constant.scalar], data, constant.offset, value)
        except (struct.error, OverflowError):
            pass  # The general way below, ten times slower, says what is wrong.
    field: Any = np.ndarray(
        constant.shape, constant.scalar, data, constant.offset, constant.strides
    )
    field[...] = _checked(constant, value)


def _checked(constant: PushConstant, value: object) -> Any:
    dtype, array = np.dtype(constant.scalar), np.asarray(value)
    if array.dtype.kind not in ("biuf" if dtype.kind == "f" else "biu"):
        raise TypeError(f"push constant {constant.name} is of type {dtype}; got {value!r}")
    if array.shape != constant.shape:
        raise ValueError(
            f"push constant {constant.name} has shape {constant.shape}, not {array.shape}"
        )
    with np.errstate(over="ignore"):
        stored = array.astype(dtype)
    kept = np.isinf(stored) == np.isinf(array) if dtype.kind == "f" else stored == array
    if not kept.all():
        raise ValueError(f"push constant {constant.name} is {value!r}, beyond the range of {dtype}")
    return stored
