"""The choice of a device under torchrun."""

import os

from .._base.device_info import DeviceInfo
from .._engine.devices import devices, preference


def device_of_this_rank() -> DeviceInfo | None:
    """Under torchrun, the ranks of a machine take its best kind of device in turn."""
    rank = os.environ.get("LOCAL_RANK", "")
    if not rank.isdigit() or os.environ.get("VKCOMPUTE_DEVICE") or not (found := devices()):
        return None
    kind = min(found, key=preference).kind
    by_gpu: dict[object, DeviceInfo] = {}
    for info in found:  # A GPU is listed once for each of its drivers.
        if info.kind == kind:
            by_gpu.setdefault(info.uuid or info.index, info)
    best = list(by_gpu.values())
    return best[int(rank) % len(best)] if len(best) > 1 else None
