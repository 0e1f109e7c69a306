"""The process's Vulkan instance and open devices. They are made on demand and last until exit.

The Vulkan code is imported on demand too, which keeps `import vkcompute` short.
"""

from __future__ import annotations

import atexit
import os
import threading
from typing import TYPE_CHECKING

from .._base.errors import Error, NoDeviceError
from .._base.interrupts import held

if TYPE_CHECKING:
    from .._vulkan.description import Description
    from .._vulkan.instance import Instance
    from .vulkan import VulkanBackend


class Runtime:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._instance: Instance | None = None
        self._descriptions: list[Description] = []
        self._absence: str | None = None
        self._backends: dict[Description, VulkanBackend] = {}

    def descriptions(self) -> list[Description]:
        """The usable devices, or NoDeviceError saying why there is none and what to install."""
        with self._lock:
            if not self._descriptions and self._absence is None:
                from .._vulkan import loader
                from .._vulkan.description import describe_devices
                from .._vulkan.instance import Instance

                try:
                    self._instance = self._instance or Instance(loader.load())
                    self._descriptions = describe_devices(self._instance)
                except NoDeviceError as error:
                    self._absence = f"No Vulkan device: {error}. {loader.what_to_install()}"
            if self._absence is not None:
                raise NoDeviceError(self._absence)
            return self._descriptions

    def backend(self, description: Description) -> VulkanBackend:
        with self._lock:
            if description not in self._backends:
                from .vulkan import VulkanBackend

                assert self._instance is not None
                try:
                    with held:
                        self._backends[description] = VulkanBackend(self._instance.vk, description)
                except Error as error:
                    raise NoDeviceError(
                        f"{description.info.name} cannot be opened: {error}"
                    ) from error
            return self._backends[description]

    def shut_down(self) -> None:
        with self._lock:
            self._absence = "No Vulkan device: Vulkan has been shut down."
            while self._backends:
                self._backends.popitem()[1].shut_down()
            if self._instance is not None:
                self._instance.destroy()
                self._instance = None

    def forget_parent(self) -> None:
        """In a forked child the driver's threads are gone, and any call on its objects can hang."""
        for backend in self._backends.values():
            backend.device.refusal = (
                Error,
                "this array or optimizer belongs to the parent process; a Vulkan device does not "
                "survive fork(). Use the 'spawn' start method, or pass NumPy arrays.",
            )
        Runtime.__init__(self)


runtime = Runtime()
# Registered at import, so that exit handlers which the program adds later can still read arrays.
atexit.register(runtime.shut_down)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=runtime.forget_parent)
