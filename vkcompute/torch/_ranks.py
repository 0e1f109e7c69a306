"""The choice of a device under torchrun."""

import os

from .._backend import DeviceInfo
from .._devices import devices, preference


def device_of_this_rank() -> DeviceInfo | None:
    """Under torchrun, the ranks of a machine take its best kind of device in turn."""
    rank = os.environ.get("LOCAL_RANK", "")
    if not rank.isdigit() or os.environ.get("VKCOMPUTE_DEVICE") or not (found := devices()):
        return None
    best = [info for info in found if info.kind == min(found, key=preference).kind]
    return best[int(rank) % len(best)] if len(best) > 1 else None
