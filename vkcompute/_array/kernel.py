"""A user's own compute shader."""

from __future__ import annotations

import operator
import os
import re
import struct
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from .._base.checks import integers
from .._base.errors import warn_once
from .._base.tensor import extent
from .array import Array, describe, tensor_of, whole_tensor

if TYPE_CHECKING:
    from .._engine.vulkan import VulkanBackend
    from .._vulkan.shaders.reflection import Buffer, PushConstant, Shader


KernelSource = str | os.PathLike[str]

_PLAIN_FORMATS = {"f4": "=f", "i4": "=i", "u4": "=I"}


def _load(source: KernelSource, defines: Mapping[str, object]) -> tuple[bytes, str]:
    """The SPIR-V, and a name for it."""
    from pathlib import Path

    from .._vulkan.shaders.compiler import Source, compile_cached

    macros = tuple(_macro(name, value) for name, value in defines.items())
    if isinstance(source, str) and any(mark in source for mark in "\n{"):
        text = source.removeprefix("\ufeff").encode()
        code = compile_cached(Source(text, defines=macros))
        return code, f"<source {zlib.crc32(text):08x}>"
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a kernel is GLSL text or a path, not {type(source).__name__}")
    path = Path(source)
    if path.suffix.lower() != ".spv":
        return compile_cached(Source.from_file(path, macros)), str(path)
    if macros:
        raise ValueError(f"defines are for GLSL, and {path} is compiled already; use constants=")
    return path.read_bytes(), os.fspath(source)


def _macro(name: object, value: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*(\([\w, ]*\))?", name, re.ASCII)):
        raise ValueError(f"defines has the key {name!r}, which is not a name in GLSL")
    if value is None:
        return name
    if isinstance(value, bool | np.bool_):
        value = int(value)  # `#if true` is false.
    if not isinstance(value, str | Real):
        raise TypeError(f"the define {name} is a number or text, not {value!r}")
    if len(str(value).splitlines()) > 1:
        raise ValueError(f"the define {name} must be one line")
    return f"{name}={value}"


def _specialization(shader: Shader, given: Mapping[int | str, object]) -> dict[int, bytes]:
    """The bytes of each given specialization constant, by its id."""
    known = {key: c for c in shader.spec_constants for key in (c.id, c.name) if key is not None}
    values: dict[int, bytes] = {}
    for key, value in given.items():
        if key not in known:
            names = (f"{c.id} ({c.name!r})" if c.name else str(c.id) for c in shader.spec_constants)
            raise ValueError(
                f"{shader.name} has no specialization constant {key!r}; it has "
                + (", ".join(dict.fromkeys(names)) or "none")
            )
        constant = known[key]
        if constant.id in values:
            raise ValueError(f"specialization constant {key!r} is given by its id and by its name")
        checked = _checked(f"specialization constant {key}", constant.scalar, (), value)
        if constant.scalar == "?":  # A VkBool32 has four bytes.
            checked = checked.astype("u4")
        values[constant.id] = checked.tobytes()
    return values


def _mapping(name: str, value: Any) -> Mapping[Any, object]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{name} must be a dict, not {type(value).__name__}")
    return value or {}


class Kernel:
    """A compute shader on one device, made by `Compute.kernel`.

    Call it with one array for each buffer, in binding order, the number of workgroups, and its
    push constants by name. The call is queued; reading an array waits for it.
    """

    def __init__(
        self,
        backend: VulkanBackend,
        source: KernelSource,
        defines: Mapping[str, object] | None = None,
        constants: Mapping[int | str, object] | None = None,
    ) -> None:
        from .._kernels.user import UserKernel  # These are slow to import.
        from .._vulkan.shaders.reflection import reflect

        defines, constants = _mapping("defines", defines), _mapping("constants", constants)
        code, name = _load(source, defines)
        # Each variant has a name of its own in a profile.
        name += "".join(f" {key}={value}" for key, value in (*defines.items(), *constants.items()))
        shader = reflect(code, name)
        if values := _specialization(shader, constants):
            shader = reflect(code, name, values)
        # Shaders often leave y and z open too, and mean them to be 1.
        if shader.local_size[0] == 1 and (id_ := shader.width_id) not in (None, *values):
            warn_once(
                f"{name} has workgroups that are one invocation wide, since local_size_x is a "
                f"specialization constant that was not given. Pass constants={{{id_}: size}}."
            )
        self._backend, self._shader = backend, shader
        self._constant_names = [reference.name for reference in shader.references]
        self._constant_names += [constant.name for constant in shader.push_constants]
        if "groups" in self._constant_names:
            raise ValueError("a push constant cannot be called `groups`; the call uses that name")
        # Those that can count the turns of a loop, and so decide how long a call takes.
        self._counters = [
            slice(c.offset, c.offset + _extent(c))
            for c in shader.push_constants
            if shader.has_loops and c.scalar[0] != "f"
        ]
        self._identity = hash((code, *values.items()))
        self._pipeline = backend.load_kernel(shader, values)
        self._op = partial(UserKernel, self._pipeline)

    def __call__(self, /, *arrays: Array, groups: int | Sequence[int], **constants: Any) -> None:
        buffers, references = self._shader.buffers, self._shader.references
        if len(arrays) != len(buffers):
            names = ", ".join(buffer.name for buffer in buffers)
            raise TypeError(f"the kernel takes {len(buffers)} arrays ({names}), not {len(arrays)}")
        counts, push = self._workgroups(groups), self._pack(constants)
        buffers, arrays = buffers + references, (*arrays, *[constants[r.name] for r in references])
        for buffer, array in zip(buffers, arrays, strict=True):
            self._check_type(buffer, array)
        if 0 not in counts:
            for buffer, array in zip(buffers, arrays, strict=True):
                self._check_size(buffer, array)
            workload = (self._identity, *[bytes(push[place]) for place in self._counters])
            pipeline, tensors = self._pipeline, [*map(tensor_of, arrays)]
            outputs, inputs = (
                [*compress(tensors, own)] for own in (pipeline.is_written, pipeline.is_read)
            )
            self._backend.launch(self._op(counts, bytes(push), workload), outputs, inputs)
            for tensor in outputs:
                tensor.storage.changed()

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
        if whole_tensor(array).storage.backend is not self._backend:
            raise ValueError(
                f"buffer {buffer.name} got {describe(array)}, which is on another device"
            )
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

    def _pack(self, constants: dict[str, Any]) -> bytearray:
        expected = self._constant_names
        if unknown := [name for name in constants if name not in expected]:
            raise TypeError(f"the kernel has no push constant {unknown[0]!r}; it has {expected}")
        if missing := [name for name in expected if name not in constants]:
            raise TypeError(f"the kernel needs a value for the push constants {missing}")
        data = bytearray(self._shader.push_bytes)
        for constant in self._shader.push_constants:
            _put(data, constant, constants[constant.name])
        return data


def _extent(constant: PushConstant) -> int:
    """The bytes from its first to its last."""
    return extent(constant.shape, constant.strides) - 1 + np.dtype(constant.scalar).itemsize


def _put(data: bytearray, constant: PushConstant, value: object) -> None:
    if not constant.shape and type(value) in (int, float) and constant.scalar in _PLAIN_FORMATS:
        try:
            return struct.pack_into(_PLAIN_FORMATS[constant.scalar], data, constant.offset, value)
        except (struct.error, OverflowError):
            pass  # The general way below, ten times slower, says what is wrong.
    field: Any = np.ndarray(
        constant.shape, constant.scalar, data, constant.offset, constant.strides
    )
    field[...] = _checked(f"push constant {constant.name}", constant.scalar, constant.shape, value)


def _checked(label: str, scalar: str, shape: tuple[int, ...], value: object) -> Any:
    dtype, array = np.dtype(scalar), np.asarray(value)
    if array.dtype.kind not in ("biuf" if dtype.kind == "f" else "biu"):
        raise TypeError(f"{label} is of type {dtype}; got {value!r}")
    if array.shape != shape:
        raise ValueError(f"{label} has shape {shape}, not {array.shape}")
    with np.errstate(over="ignore"):
        stored = array.astype(dtype)
    kept = np.isinf(stored) == np.isinf(array) if dtype.kind == "f" else stored == array
    if not kept.all():
        raise ValueError(f"{label} is {value!r}, beyond the range of {dtype}")
    return stored
