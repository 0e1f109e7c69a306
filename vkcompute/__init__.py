"""A Vulkan compute runtime with fused optimizers."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import _stored, learning, ops, optim
from ._array.array import Array, Parameter
from ._array.compute import Compute
from ._array.kernel import Kernel
from ._array.modes import autocast, no_grad
from ._base.device_info import DeviceInfo, KernelTime, Stats
from ._base.errors import (
    CheckpointError,
    DeviceLostError,
    Error,
    NoDeviceError,
    OutOfMemoryError,
    ShaderError,
)
from ._engine.devices import devices

if TYPE_CHECKING:
    from . import nn
else:

    def __getattr__(name):
        """Imports `nn` on first use, which keeps `import vkcompute` short."""
        if name == "nn":
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_stored.keep_old_modules()

__version__ = "0.2.0.dev0"

__all__ = [
    "Array",
    "CheckpointError",
    "Compute",
    "DeviceInfo",
    "DeviceLostError",
    "Error",
    "Kernel",
    "KernelTime",
    "NoDeviceError",
    "OutOfMemoryError",
    "Parameter",
    "ShaderError",
    "Stats",
    "autocast",
    "devices",
    "learning",
    "nn",
    "no_grad",
    "ops",
    "optim",
]
