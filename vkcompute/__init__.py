"""A Vulkan compute runtime with fused optimizers."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import learning, optim
from ._array import Array
from ._backend import DeviceInfo, KernelTime, Stats
from ._compute import Compute
from ._devices import devices
from ._errors import (
    CheckpointError,
    DeviceLostError,
    Error,
    NoDeviceError,
    OutOfMemoryError,
    ShaderError,
)
from ._kernel import Kernel
from ._parameter import Parameter
from ._tape import no_grad

if TYPE_CHECKING:
    from . import nn, ops
else:

    def __getattr__(name):
        """These two load on first use, which keeps the import short."""
        if name in ("nn", "ops"):
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__version__ = "0.1.0"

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
    "devices",
    "learning",
    "nn",
    "no_grad",
    "ops",
    "optim",
]
