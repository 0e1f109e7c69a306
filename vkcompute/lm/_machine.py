"""The device that a command takes, and how much a run may use of it."""

import platform
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from .. import Compute, DeviceInfo, devices
from .._array.capacity import capacity_of, is_untuned_gpu
from ._models.causal_lm import compute_for, default_device
from ._reporting import log

if TYPE_CHECKING:
    from ._training.ranks import Ranks

_SHARE_OF_FREE_MEMORY = 0.85  # The driver, and gaps between arrays, take some too.


class Machine(NamedTuple):
    compute: Compute
    memory: int  # the bytes that the run may take
    precision: str  # "float32", or else the type for autocast
    is_gpu: bool
    dry_run: Callable[[], Any]  # gives a new `DryRun`, which stands for the device
    ranks: int = 1  # the processes that share each batch


def fastest(device: str | DeviceInfo | Compute | None) -> Compute:
    """The device that is named, or else the best GPU, or else the CPU."""
    name = device or default_device()
    if name == "auto" and (found := devices()) and all(x.kind == "software" for x in found):
        log.warning(
            "The only Vulkan driver is a software one, so this runs on the CPU, which is faster."
        )
        name = "cpu"
    if is_untuned_gpu(compute := compute_for(name)):
        log.warning(
            "%s is not tuned yet. `vkcompute tune` takes a minute, and may help.", compute.name
        )
    return compute


def describe_machine(
    compute: Compute, most_gigabytes: float | None, precision: str | None
) -> Machine:
    ram = psutil.virtual_memory()
    capacity = capacity_of(compute, ram.available, ram.total)
    memory = most_gigabytes * 1e9 if most_gigabytes else _SHARE_OF_FREE_MEMORY * capacity.free_bytes
    precision = precision or ("float16" if capacity.has_float16_units else "float32")
    return Machine(compute, int(memory), precision, capacity.is_gpu, capacity.dry_run)


def machine_among(
    ranks: "Ranks", compute: Compute, most_gigabytes: float | None, precision: str | None
) -> Machine:
    """All ranks take one precision, and those on one device divide its free memory."""
    machine = describe_machine(compute, most_gigabytes, precision)
    if len(set(ranks.gather(machine.precision))) > 1:
        machine = machine._replace(precision="float32")
    places = ranks.gather((platform.node(), compute.device))
    sharing = 1 if most_gigabytes else places.count(places[ranks.rank])
    return machine._replace(memory=machine.memory // sharing, ranks=ranks.count)
