"""A handle on one device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ._array import Array
from ._backend import Backend, DeviceInfo, KernelTime, Stats
from ._checks import integers, real_array
from ._contents import extremes_of
from ._devices import device_name, open_backend
from ._dtypes import DType, is_real
from ._errors import Error
from ._kernel import Kernel, KernelSource
from ._tape import local

if TYPE_CHECKING:
    from .learning._calls import Learning
    from .vulkan.backend import VulkanBackend

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Compute:
    """Arrays, kernels and update rules on one device.

    `device` is "vulkan" (the best Vulkan device), "vulkan:1", part of a device's name, "cpu", or
    "auto" (Vulkan if there is a device, else the CPU). The default is VKCOMPUTE_DEVICE, or else
    "vulkan". Handles on one device share everything, so they are cheap.
    """

    def __init__(self, device: str | DeviceInfo | None = None) -> None:
        self._backend = open_backend(device_name(device, default="vulkan"))
        self._closed = False

    @classmethod
    def _on(cls, backend: Backend) -> Compute:
        compute = cls.__new__(cls)
        compute._backend, compute._closed = backend, False
        return compute

    @property
    def backend(self) -> Literal["vulkan", "cpu"]:
        return self._backend.name

    @property
    def device(self) -> str:
        """The name that selects this device: "cpu" or "vulkan:<index>"."""
        info = self._backend.info
        return "cpu" if info is None else f"vulkan:{info.index}"

    @property
    def name(self) -> str:
        """The device's own name, for people to read."""
        info = self._backend.info
        return "CPU" if info is None else info.name

    @property
    def learning(self) -> Learning:
        """The update rules, as direct calls on this device."""
        from .learning._calls import Learning  # That layer is built on this one.

        return Learning(self)

    def array(
        self, values: ArrayLike, dtype: DTypeLike | None = None, *, requires_grad: bool = False
    ) -> Array:
        """Copy values to the device. An array keeps its type; Python floats become float32."""
        backend = self._open_backend()
        host = real_array("an array", values)
        if dtype is None and host.dtype.kind == "f" and _is_plain_python(values):
            dtype = np.float32
        host = host.astype(_storable(host.dtype if dtype is None else dtype), copy=False)
        array = Array(self, backend.upload(host))
        if local.tape is not None:
            array = copy(array)  # Each replay starts from these values, whatever the last one did.
        array._contents.extremes, array.requires_grad = extremes_of(host), requires_grad
        return array

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        """A new array of zeros on the device."""
        backend = self._open_backend()
        shape = integers("a shape's lengths", shape if np.ndim(shape) else [shape])
        if min(shape, default=0) < 0:
            raise ValueError(f"shape {shape} has a negative length")
        return Array(self, backend.zeros([(shape, _storable(dtype))])[0])

    def kernel(
        self,
        source: KernelSource,
        *,
        defines: Mapping[str, object] | None = None,
        constants: Mapping[Any, object] | None = None,
    ) -> Kernel:
        """Load a compute shader from GLSL text, a GLSL file or a .spv file.

        `defines` are macros for GLSL's preprocessor. `constants` are specialization constants, by
        id or by name.
        """
        return Kernel(self._vulkan_backend("a GLSL kernel"), source, defines, constants)

    def capture(self, function: _Function) -> _Function:
        """Decorates a function, so that its work is recorded once and then replayed.

        Its array arguments, NumPy or device, may hold new values at each call. Other shapes, or
        other values of its other arguments, make a new recording. Its Python code runs only then.
        """
        from ._capture import captured

        self._open_backend()
        return cast(_Function, captured(self, function))

    def synchronize(self) -> None:
        """Wait until all the work queued on the device is done."""
        self._open_backend().synchronize()

    @contextmanager
    def profile(self) -> Iterator[dict[str, KernelTime]]:
        """Time the dispatches in this block on the device. The dict is complete once it ends."""
        backend, times = self._vulkan_backend("a profile"), dict[str, KernelTime]()
        backend.start_profile(times)
        try:
            yield times
        finally:
            backend.stop_profile()

    def stats(self) -> Stats:
        """The counters of the device, which all its handles share."""
        return self._backend.stats()

    def close(self) -> None:
        """Finish the queued work and give back spare memory. Arrays and kernels stay valid."""
        if not self._closed:
            self._closed = True
            self._backend.release_spare_memory()

    def __enter__(self) -> Compute:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Compute:
        return self

    def __repr__(self) -> str:
        return f"Compute({self.device!r})"

    def __copy__(self) -> Compute:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> str:
        raise TypeError(
            "a Compute cannot be pickled, nor an optimizer that runs on one; pickle its .device, "
            "or the optimizer's state_dict()"
        )

    def _reopened(self) -> Compute:
        """What has outlived this handle goes on with another."""
        return Compute._on(self._backend) if self._closed else self

    def _vulkan_backend(self, purpose: str) -> VulkanBackend:
        if self.backend != "vulkan":
            raise Error(f"{purpose} needs a Vulkan device, and this Compute is on the CPU")
        return cast("VulkanBackend", self._open_backend())

    def _open_backend(self) -> Backend:
        if self._closed:
            raise Error("this Compute is closed; make a new one")
        return self._backend


def named_compute(device: Any) -> Compute:
    """For arguments that also take a handle, and whose default is "auto"."""
    if isinstance(device, Compute):
        device._open_backend()
        return device
    return Compute(device_name(device, default="auto"))


def _is_plain_python(values: object) -> bool:
    return type(values) in (list, tuple, float)


def _storable(dtype: DTypeLike) -> DType:
    resolved: DType = np.dtype(dtype)
    if not is_real(resolved):
        raise TypeError(f"a device array holds real numbers, not {resolved}")
    return resolved if resolved.isnative else resolved.newbyteorder("=")
