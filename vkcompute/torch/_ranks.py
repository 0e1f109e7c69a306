"""The choice of a device under torchrun."""

import os

from .._base.device_info import DeviceInfo
from .._engine.devices import best_gpus, devices, local_rank


def device_of_this_rank() -> DeviceInfo | None:
    """Under torchrun, the ranks of a machine take its best kind of device in turn."""
    rank = local_rank()
    if rank is None or os.environ.get("VKCOMPUTE_DEVICE") or not (found := devices()):
        return None
    best = best_gpus(found)
    return best[rank % len(best)] if len(best) > 1 else None
