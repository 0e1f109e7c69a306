"""Keeps submits short. Windows and amdgpu reset a GPU that is busy with one for 2 seconds.

Time is estimated from bytes, at rates below those of the slowest hardware in use.
"""

from .description import Description, MemoryFlags, MemoryType

SUBMIT_SECONDS = 0.4
_VIDEO_MEMORY_RATE = 16e9
_SHARED_MEMORY_RATE = 8e9
_BUS_RATE = 3e9  # PCIe 3.0 with four lanes


def seconds_per_byte(description: Description, type_: MemoryType) -> float:
    kind = description.info.kind
    if kind == "software":
        return 0.0  # It has no watchdog.
    if kind == "integrated":
        return 1 / _SHARED_MEMORY_RATE
    return 1 / (_VIDEO_MEMORY_RATE if MemoryFlags.DEVICE_LOCAL in type_.flags else _BUS_RATE)
