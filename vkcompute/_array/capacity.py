"""What a device can take: the facts from which a training run is planned."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .._engine.vulkan import VulkanBackend
from .._kernels import matmul
from .compute import Compute, backend_behind
from .dry_run import DryRun


class Capacity(NamedTuple):
    free_bytes: int
    is_gpu: bool
    has_float16_units: bool
    dry_run: Callable[[], DryRun]


def capacity_of(compute: Compute, free_ram: int, all_ram: int) -> Capacity:
    backend = backend_behind(compute)
    if not isinstance(backend, VulkanBackend):
        return Capacity(free_ram, False, False, partial(DryRun, None))
    free, description = backend.pools.heaps.free_bytes(), backend.description
    if backend.info.kind != "discrete":
        # An APU's firmware may carve out memory that the system never sees. The heaps' flags do
        # not show how much, since RADV moves bytes between them, but RAM holds only so much.
        carved_out = max(0, sum(description.heap_sizes) - all_ram)
        free = min(free, carved_out + free_ram)
    is_gpu = backend.info.kind != "software"
    has_units = is_gpu and backend.chosen(matmul.IN_16_BITS["float16"]).is_on_units
    return Capacity(free, is_gpu, has_units, partial(DryRun, description))


def is_untuned_gpu(compute: Compute) -> bool:
    backend = backend_behind(compute)
    is_gpu = isinstance(backend, VulkanBackend) and backend.info.kind != "software"
    return is_gpu and not backend.tuning.winners  # type: ignore[attr-defined]
