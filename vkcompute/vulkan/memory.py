"""A device's pools, and what is tried before an allocation fails."""

import gc
from collections.abc import Sequence
from math import prod

from .._backend import Shape
from .._dtypes import DType
from .blocks import Heaps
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
        heaps, host_types = Heaps(device), types_for_host(device.description)
        self.heaps = heaps
        array_types = types_for_arrays(device.description)
        self.arrays = Pool(device, heaps, array_types, _ARRAY_BLOCK, queue.is_idle)
        # The host writes to these two, so their tensors are held until the device is done.
        self.mirrors = Pool(device, heaps, host_types, _HOST_BLOCK, queue.is_idle)
        self.staging = Pool(device, heaps, host_types, _HOST_BLOCK, queue.is_idle)

    def allocate(self, pool: Pool, tensors: Sequence[tuple[Shape, DType]]) -> list[Storage]:
        size = sum(prod(shape) * dtype.itemsize for shape, dtype in tensors)
        if size > pool.capacity:
            raise pool.out_of_memory(size)
        storages = pool.allocate(tensors, spill=False)
        if storages is None:
            # Memory may be held by cycles of garbage, by queued work or as a spare block.
            gc.collect()
            self.release_spare()
            storages = pool.allocate(tensors, spill=True)
        if storages is None:
            raise pool.out_of_memory(size)
        return storages

    def release_spare(self) -> None:
        self._queue.finish()
        self._device.release_discarded()
        self.trim(keep_spare=False)

    def trim(self, keep_spare: bool = True) -> None:
        for pool in (self.arrays, self.mirrors, self.staging):
            pool.trim(keep_spare)
