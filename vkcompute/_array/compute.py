"""A handle on one device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._base.checks import finite, flag, integers, positive, real_array
from .._base.device_info import DeviceInfo, KernelTime, Stats
from .._base.dtypes import named_type, operand_values
from .._base.errors import Error
from .._base.nests import leaves_of
from .._base.tensor import Shape, Storage
from .._engine.backend import Backend
from .._engine.devices import device_name, open_backend
from .array import Array, backend_of, read_parts, switch_storages, tensor_of, wrap, write_parts
from .kernel import Kernel, KernelSource
from .modes import mode
from .operands import filled, type_of

if TYPE_CHECKING:
    from .._engine.vulkan import VulkanBackend
    from ..learning import Learning

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NARROW: dict[type, Any] = {float: np.float32, int: np.int32}


class Compute:
    """Arrays, kernels and update rules on one device.

    `device` is "vulkan" (the best Vulkan device), "vulkan:1", part of a device's name, "cpu", or
    "auto" (Vulkan if there is a device, else the CPU). The default is VKCOMPUTE_DEVICE, or else
    "vulkan". Handles on one device share everything, so they are cheap.
    """

    def __init__(self, device: str | DeviceInfo | None = None) -> None:
        self._backend = open_backend(device_name(device, default="vulkan"))
        self._closed = False

    @property
    def backend(self) -> Literal["vulkan", "cpu"]:
        return self._backend.name

    @property
    def device(self) -> str:
        """The name that selects this device: "cpu" or "vulkan:<index>"."""
        return self._backend.label

    @property
    def name(self) -> str:
        """The device's own name, for people to read."""
        info = self._backend.info
        return "CPU" if info is None else info.name

    @property
    def learning(self) -> Learning:
        """The update rules, as direct calls on this device."""
        return _learning_class()(self)

    def array(
        self, values: ArrayLike, dtype: DTypeLike | None = None, *, requires_grad: bool = False
    ) -> Array:
        """Copy values to the device. An array keeps its type; Python floats become float32."""
        backend = self._open_backend()
        host = real_array("an array", values)
        if dtype is None and host.dtype.kind == "f" and _is_plain_python(values):
            dtype = np.float32
        host = host.astype(named_type(host.dtype if dtype is None else dtype).dtype, copy=False)
        # A copy of a mask is a mask.
        type_ = type_of(values) if dtype is None and isinstance(values, Array) else None
        array = wrap(backend.upload(host, type_))
        if mode.checkpoint is not None:
            mode.checkpoint.note_host_values(host)
        array.requires_grad = requires_grad
        return self._made(array)

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        """A new array of zeros on the device."""
        return self._made(
            wrap(self._open_backend().zeros(_checked_shape(shape), named_type(dtype)))
        )

    def ones(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        """A new array of ones on the device."""
        return self.full(shape, 1, dtype)

    def full(
        self, shape: int | Sequence[int], value: float, dtype: DTypeLike | None = None
    ) -> Array:
        """A new array of one number. By default a Python float gives float32, and an int int32."""
        if (number := real_array("the value", value)).ndim:
            raise TypeError(f"the value must be one number, not an array of shape {number.shape}")
        type_ = named_type(_NARROW.get(type(value), number.dtype) if dtype is None else dtype)
        return self._made(filled(self._open_backend(), _checked_shape(shape), number.item(), type_))

    def arange(
        self,
        start: float,
        stop: float | None = None,
        step: float = 1,
        dtype: DTypeLike | None = None,
    ) -> Array:
        """As NumPy's: `arange(n)` counts from 0 to n − 1. By default it is int32 or float32."""
        start, stop = (0, start) if stop is None else (start, stop)
        finite("start", start)
        finite("stop", stop)
        positive("the size of step", abs(step))
        values = np.arange(start, stop, step)
        return self.array(operand_values(values)[0] if dtype is None else values, dtype)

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

    @overload
    def capture(
        self, function: _Function, *, static: bool = ..., check: bool = ...
    ) -> _Function: ...

    @overload
    def capture(
        self, *, static: bool = ..., check: bool = ...
    ) -> Callable[[_Function], _Function]: ...

    def capture(self, function: Any = None, *, static: bool = False, check: bool = False) -> Any:
        """Decorates a function, so that each call's work goes to the device as one recording.

        Its Python runs at every call, and work that was recorded before is replayed. With `static`
        the Python stops running once it repeats itself; with `check` as well it goes on, and a call
        raises if the static replay would have differed.
        """
        if function is None:
            return partial(self.capture, static=static, check=check)
        from .capture import CapturedFunction  # These are slow to import.
        from .static import StaticFunction

        backend, check = self._open_backend(), flag("check", check)
        if flag("static", static):
            return StaticFunction(backend, function, check).wrapper()
        return CapturedFunction(backend, function).wrapper()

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

    def reset_peak(self) -> None:
        """Start `stats().peak_bytes` anew, from what is allocated now."""
        self._backend.reset_peak()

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

    def _made(self, array: Array) -> Array:
        tensor_of(array).storage.maker = self
        return array

    def _vulkan_backend(self, purpose: str) -> VulkanBackend:
        if self.backend != "vulkan":
            raise Error(f"{purpose} needs a Vulkan device, and this Compute is on the CPU")
        return cast("VulkanBackend", self._open_backend())

    def _open_backend(self) -> Backend:
        if self._closed:
            raise Error("this Compute is closed; make a new one")
        return self._backend


@cache
def _learning_class() -> type[Learning]:
    from ..learning import Learning  # That layer is built on this one.

    return Learning


backend_behind: Callable[[Compute], Backend] = Compute._open_backend


def compute_on(backend: Backend) -> Compute:
    compute = Compute.__new__(Compute)
    compute._backend, compute._closed = backend, False
    return compute


def compute_of(array: Array) -> Compute:
    maker = tensor_of(array).storage.maker
    return compute_on(backend_of(array)) if maker is None else reopened(maker)


def reopened(compute: Compute) -> Compute:
    """What has outlived a handle goes on with another."""
    return compute_on(compute._backend) if compute._closed else compute


def prepare_move(values: Iterable[Any], compute: Compute) -> Callable[[], None]:
    """Copies the device arrays among the values. Calling the result switches them to the copies.

    Views of one storage go on sharing it.
    """
    backend = compute._open_backend()
    given = [
        x for x in leaves_of([*values]) if isinstance(x, Array) and backend_of(x) is not backend
    ]
    copies: dict[Storage, Storage] = {}
    for array in given:
        if (storage := tensor_of(array).storage) not in copies:
            (target,) = backend.allocate(
                [((storage.nbytes // array.dtype.itemsize,), type_of(array))]
            )
            write_parts(compute._made(wrap(target)), (part for _, part in read_parts(array)))
            copies[storage], target.storage.bounds = target.storage, storage.bounds
    return partial(switch_storages, given, copies)


def named_compute(device: Any) -> Compute:
    """For arguments that also take a handle, and whose default is "auto"."""
    if isinstance(device, Compute):
        device._open_backend()
        return device
    return Compute(device_name(device, default="auto"))


def _is_plain_python(values: object) -> bool:
    return type(values) in (list, tuple, float)


def _checked_shape(shape: Any) -> Shape:
    lengths = integers("a shape's lengths", shape if np.ndim(shape) else [shape])
    if min(lengths, default=0) < 0:
        raise ValueError(f"shape {lengths} has a negative length")
    return lengths
