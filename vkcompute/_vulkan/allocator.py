"""A device's pools, and what is tried before an allocation fails."""

import gc
from collections.abc import Callable, Sequence

from .blocks import ALIGNMENT, Heaps, Span
from .description import MemoryType, types_for_arrays, types_for_host
from .logical_device import Device
from .pools import Allocation, Pool
from .queue import Queue

ARRAY_BLOCK = 256 * 2**20
_HOST_BLOCK = 32 * 2**20


class Pools:
    def __init__(self, device: Device, queue: Queue) -> None:
        self._device = device
        self._queue = queue
        description = device.description
        self.heaps = Heaps(device)
        self.peak_bytes = 0
        self.on_shortage: Callable[[], None] = lambda: None  # frees what can be made again

        def pool(types: list[MemoryType], home: set[int], block_size: int) -> Pool:
            return Pool(device, self.heaps, types, home, block_size, queue.wait)

        self.arrays = pool(types_for_arrays(description), description.own_heaps, ARRAY_BLOCK)
        # The host writes to these two, so their tensors are held until the device is done.
        host_types = types_for_host(description)
        self.mirrors, self.staging = (
            pool(host_types, {type_.heap for type_ in host_types}, _HOST_BLOCK) for _ in range(2)
        )

    @property
    def bytes_in_use(self) -> int:
        return self.arrays.bytes_in_use + self.mirrors.bytes_in_use

    def allocate(self, pool: Pool, sizes: Sequence[int]) -> list[Allocation]:
        """Each is freed with its last reference."""
        allocations = []
        for spans in self.take(pool, sizes):
            allocations.append(Allocation(spans, pool is not self.arrays))
            self._device.finalizers.add(allocations[-1], pool.free, spans)
        return allocations

    def allocate_array(self, size: int) -> Allocation:
        """As `allocate`, and quicker where a block has room, as it has in a steady loop."""
        pool = self.arrays
        span = pool.take(size + -size % ALIGNMENT, may_grow=False) if size else None
        if span is None:
            return self.allocate(pool, [size])[0]
        self.peak_bytes = max(self.peak_bytes, pool.bytes_in_use + self.mirrors.bytes_in_use)
        allocation = Allocation([span])
        self._device.finalizers.add(allocation, pool.free, allocation.spans)
        return allocation

    def take(self, pool: Pool, sizes: Sequence[int]) -> list[list[Span]]:
        """The caller frees these spans."""
        size = sum(sizes)
        if size > pool.capacity:
            raise pool.out_of_memory(size)
        # Garbage is collected before the first spill only, or else every step would collect.
        spans = pool.allocate(sizes, pool.has_spilled and pool.spare_bytes < size)
        if spans is None and pool.spare_bytes:
            pool.release_spare()
            spans = pool.allocate(sizes, pool.has_spilled)
        if spans is None:
            self.on_shortage()
            self._device.release_discarded()
            spans = pool.allocate(sizes, pool.has_spilled)
        if spans is None:
            gc.collect()
            self.release_spare()
            spans = pool.allocate(sizes, spill=True)
        if spans is None and self.heaps.heeds_budget:
            # Paging is slow, but the work gets done. This lasts, or every step would come here.
            self.heaps.heeds_budget = False
            self.heaps.forget_refusals()
            spans = pool.allocate(sizes, spill=True)
        if spans is None:
            raise pool.out_of_memory(size)
        self.peak_bytes = max(self.peak_bytes, self.bytes_in_use)
        return spans

    def release_spare(self) -> None:
        self._queue.finish()
        self._device.release_discarded()
        for pool in (self.arrays, self.mirrors, self.staging):
            pool.release_spare(spilled_too=True)
        self.heaps.forget_refusals()
