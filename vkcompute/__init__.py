"""A Vulkan compute runtime with fused optimizers."""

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
    "optim",
]
