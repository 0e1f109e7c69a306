"""Keeps submits short. Windows and amdgpu reset a GPU that is busy with one for 2 seconds.

Time is estimated from bytes and operations, at rates below those of the slowest hardware in use.
"""

from math import inf

from .description import Description, MemoryFlags, MemoryType

_SUBMIT_SECONDS = 0.4
_VIDEO_MEMORY_RATE = 16e9
_SHARED_MEMORY_RATE = 8e9
_BUS_RATE = 3e9  # PCIe 3.0 with four lanes
SECONDS_PER_FLOP = 1 / 50e9


def submit_seconds(description: Description) -> float:
    """A software driver has no watchdog."""
    return inf if description.info.kind == "software" else _SUBMIT_SECONDS


def seconds_per_byte(description: Description, type_: MemoryType) -> float:
    kind = description.info.kind
    if kind == "integrated":
        return 1 / _SHARED_MEMORY_RATE
    local = kind != "software" and MemoryFlags.DEVICE_LOCAL in type_.flags
    return 1 / (_VIDEO_MEMORY_RATE if local else _BUS_RATE)


def user_kernel_seconds(description: Description, invocations: int) -> float:
    """Its work is unknown, so only small dispatches share a submit, and at most 200 of them."""
    if description.info.kind == "software":
        return 0.0
    return _SUBMIT_SECONDS * min(1, 1 / 200 + invocations / 2**15)
