"""A device's pools, and what is tried before an allocation fails."""

import gc
from collections.abc import Sequence
from math import prod

from .._backend import Shape
from .._dtypes import DType
from .blocks import Heaps
from .description import MemoryType
from .device import Device
from .memory_types import types_for_arrays, types_for_host
from .pools import Pool, Storage
from .queue import Queue

_ARRAY_BLOCK = 256 * 2**20
_HOST_BLOCK = 32 * 2**20


class Pools:
    def __init__(self, device: Device, queue: Queue) -> None:
        self._device = device
        self._queue = queue
        description = device.description
        self.heaps = Heaps(device)

        def pool(types: list[MemoryType], home: set[int], block_size: int) -> Pool:
            return Pool(device, self.heaps, types, home, block_size, queue.wait)

        self.arrays = pool(types_for_arrays(description), description.own_heaps, _ARRAY_BLOCK)
        # The host writes to these two, so their tensors are held until the device is done.
        host_types = types_for_host(description)
        self.mirrors, self.staging = (
            pool(host_types, {type_.heap for type_ in host_types}, _HOST_BLOCK) for _ in range(2)
        )

    def allocate(self, pool: Pool, tensors: Sequence[tuple[Shape, DType]]) -> list[Storage]:
        size = sum(prod(shape) * dtype.itemsize for shape, dtype in tensors)
        if size > pool.capacity:
            raise pool.out_of_memory(size)
        # Garbage is collected before the first spill only, or else every step would collect.
        storages = pool.allocate(tensors, spill=pool.has_spilled and pool.spare_bytes < size)
        if storages is None and pool.spare_bytes:
            pool.release_spare()
            storages = pool.allocate(tensors, spill=pool.has_spilled)
        if storages is None:
            gc.collect()
            self.release_spare()
            storages = pool.allocate(tensors, spill=True)
        if storages is None and self.heaps.heeds_budget:
            # Paging is slow, but the work gets done. This lasts, or every step would come here.
            self.heaps.heeds_budget = False
            self.heaps.forget_refusals()
            storages = pool.allocate(tensors, spill=True)
        if storages is None:
            raise pool.out_of_memory(size)
        return storages

    def release_spare(self) -> None:
        self._queue.finish()
        self._device.release_discarded()
        for pool in (self.arrays, self.mirrors, self.staging):
            pool.release_spare(spilled_too=True)
        self.heaps.forget_refusals()
