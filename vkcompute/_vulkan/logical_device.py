"""The logical device, and the lifetime of everything made from it."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from .._base.errors import DeviceLostError, Error
from .._base.finalizers import Finalizers
from .._base.interrupts import deliver, held
from . import features
from .api import Api, Handle
from .description import PORTABILITY_SUBSET, Description

_LOCK_SECONDS = 0.05
_WATCHDOG_OF_MACOS = (
    ' The likely cause is the watchdog of macOS, which ends work for "Impacting Interactivity". '
    "Start Python with AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1, or let the display sleep."
)

_IRREGULAR = {
    "Memory": ("vkAllocateMemory", "vkFreeMemory"),
    "Pipeline": ("vkCreateComputePipelines", "vkDestroyPipeline"),
}


def _functions(kind: str) -> tuple[str, str]:
    return _IRREGULAR.get(kind) or (f"vkCreate{kind}", f"vkDestroy{kind}")


class Device:
    """Owns every Vulkan object of one device, and the lock under which they are all used."""

    def __init__(self, vk: Api, description: Description) -> None:
        self.vk = vk
        self.description = description
        self.limits = description.limits
        self.lock = threading.Lock()
        self.holder: int | None = None  # the thread that has the lock
        self.refusal: tuple[type[Error], str] | None = None
        self.on_loss: Callable[[], None] = lambda: None
        self.objects: dict[tuple[str, Handle], None] = {}  # in order of creation
        self.finalizers = Finalizers()  # They run under the lock.
        self.handle = self._create()

    def _create(self) -> Handle:
        vk, description = self.vk, self.description
        enabled, extensions = features.request(vk, description.info.features, description.version)
        # The specification demands that a device which offers the subset has it enabled.
        if description.is_portability_subset:
            extensions.append(PORTABILITY_SUBSET)
        queue = vk.struct(
            "VkDeviceQueueCreateInfo",
            queueFamilyIndex=description.queue_family,
            queueCount=1,
            pQueuePriorities=[1.0],
        )
        info = vk.struct(
            "VkDeviceCreateInfo",
            pNext=enabled,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=extensions,
        )
        return vk.get("vkCreateDevice", description.handle, info, vk.NULL)

    def create(self, kind: str, *arguments: Any) -> Handle:
        """Create an object; `kind` is its type without the Vk, such as "Buffer"."""
        handle = self.vk.get(_functions(kind)[0], self.handle, *arguments, self.vk.NULL)
        self.objects[kind, handle] = None
        return handle

    def destroy(self, kind: str, handle: Handle) -> None:
        del self.objects[kind, handle]
        getattr(self.vk, _functions(kind)[1])(self.handle, handle, self.vk.NULL)

    def can_be_entered(self) -> bool:
        return self.refusal is None and self.holder != threading.get_ident()

    def wait_for_lock(self) -> None:
        if self.holder == threading.get_ident():
            raise Error("a finalizer or signal handler used the device in the middle of a call")
        # The refusal comes first, since in a forked child the lock may never be released.
        while self.refusal is None:
            if self.lock.acquire(timeout=_LOCK_SECONDS):
                return
            deliver()
        raise self.refusal[0](self.refusal[1])

    def note_loss(self, error: Error) -> Error:
        message = (
            f"{self.description.info.name} was lost ({error}). Its arrays are gone; restart the "
            "program to use it again."
        )
        if self.description.is_moltenvk:
            message += _WATCHDOG_OF_MACOS
        self.refusal = DeviceLostError, message
        self.on_loss()
        return DeviceLostError(self.refusal[1])

    def release_discarded(self) -> None:
        if self.finalizers.due and self.refusal is None:
            self.finalizers.run()

    def close(self) -> None:
        with self.lock:
            self.refusal = (Error, "the Vulkan device has been shut down")
            self.vk.vkDeviceWaitIdle(self.handle)  # A lost device needs destroying all the same.
            for kind, handle in reversed(list(self.objects)):
                self.destroy(kind, handle)
            self.vk.vkDestroyDevice(self.handle, self.vk.NULL)


class _OnDevice(Protocol):
    @property
    def device(self) -> Device: ...


_Owner = TypeVar("_Owner", bound=_OnDevice)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def exclusive(
    method: Callable[Concatenate[_Owner, _Arguments], _Result],
) -> Callable[Concatenate[_Owner, _Arguments], _Result]:
    """Marks a way into the device: it takes the lock, and refuses if the device is unusable."""

    @wraps(method)
    def locked(self: _Owner, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        device = self.device
        with held:
            if device.refusal is not None or not device.lock.acquire(False):
                device.wait_for_lock()
            try:
                device.holder = threading.get_ident()
                if device.refusal is not None:
                    raise device.refusal[0](device.refusal[1])
                if device.finalizers.due:
                    device.finalizers.run()
                return method(self, *args, **kwargs)
            except DeviceLostError as error:
                if device.refusal is not None:
                    raise
                raise device.note_loss(error) from error
            finally:
                try:
                    if device.finalizers.due:
                        device.release_discarded()
                finally:
                    device.holder = None
                    device.lock.release()

    return locked
