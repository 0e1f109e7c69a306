"""Blocks of Vulkan memory, and the count of what each heap holds."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._base.dtypes import HostArray
from .._base.errors import DeviceLostError, Error, OutOfMemoryError
from .._base.threads import copy_into
from .api import VERSION_1_2, WHOLE_SIZE
from .description import MemoryFlags, MemoryType, types_for_host
from .features import DEVICE_ADDRESS, MEMORY_BUDGET
from .intervals import FreeList
from .logical_device import Device
from .watchdog import is_across_the_bus, seconds_per_byte

# The largest that any device may demand of a binding's offset or of a flushed range.
ALIGNMENT = 256

_serial_numbers = itertools.count()

_log = logging.getLogger("vkcompute")


def readable(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size:,} bytes"


class Block:
    """One allocation with one buffer over all of it, mapped if it can be."""

    def __init__(self, device: Device, size: int, type_: MemoryType, buffer: Any, memory: Any):
        self.device = device
        self.serial_number = next(_serial_numbers)
        self.size = size
        self.type = type_
        self.buffer, self.buffer_id = buffer, int(device.vk.ffi.cast("uint64_t", buffer))
        self.memory = memory
        self.across_the_bus = is_across_the_bus(device.description, type_)
        self.seconds_per_byte = seconds_per_byte(device.description, self.across_the_bus)
        self.fast_to_read = MemoryFlags.HOST_CACHED in type_.flags
        self._coherent = MemoryFlags.HOST_COHERENT in type_.flags
        self.mapped: HostArray | None = None
        if MemoryFlags.HOST_VISIBLE in type_.flags:
            address = device.vk.get("vkMapMemory", device.handle, memory, 0, WHOLE_SIZE, 0)
            self.mapped = np.frombuffer(device.vk.ffi.buffer(address, size), np.uint8)
        self.free = FreeList()
        self.free.add(0, size)
        self.bytes_in_use = 0
        self.last_use = 0  # the number of the last submission that touches it

    @cached_property
    def device_address(self) -> int:
        """Where shaders find it, on a device with buffer device addresses."""
        device, vk = self.device, self.device.vk
        suffix = "" if device.description.version >= VERSION_1_2 else "KHR"
        query = vk.device_procedure(device.handle, f"vkGetBufferDeviceAddress{suffix}")
        return int(query(device.handle, vk.struct("VkBufferDeviceAddressInfo", buffer=self.buffer)))

    def write(self, offset: int, data: Any) -> None:
        """Of bytes, or an array of them. The block must be mapped, and the device done with it."""
        assert self.mapped is not None
        if type(data) is bytes:
            self.mapped.data[offset : offset + len(data)] = data
        else:
            copy_into(self.mapped[offset : offset + len(data)], data)
        if not self._coherent:
            self.flush(offset, len(data) + -len(data) % ALIGNMENT)

    def read(self, offset: int, data: HostArray) -> None:
        assert self.mapped is not None
        if not self._coherent:
            self.invalidate(offset, len(data) + -len(data) % ALIGNMENT)
        copy_into(data, self.mapped[offset : offset + len(data)])

    def flush(self, offset: int, size: int) -> None:
        """Call after the host writes."""
        if not self._coherent:
            self._call_on_range("vkFlushMappedMemoryRanges", offset, size)

    def invalidate(self, offset: int, size: int) -> None:
        """Call before the host reads."""
        if not self._coherent:
            self._call_on_range("vkInvalidateMappedMemoryRanges", offset, size)

    def _call_on_range(self, function: str, offset: int, size: int) -> None:
        vk = self.device.vk
        part = vk.struct("VkMappedMemoryRange", memory=self.memory, offset=offset, size=size)
        vk.call(function, self.device.handle, 1, part)


class Span(NamedTuple):
    """A range of a block's bytes."""

    block: Block
    offset: int
    size: int

    def part(self, start: int, size: int) -> "Span":
        return Span(self.block, self.offset + start, min(size, self.size - start))

    def parts(self, size: int) -> Iterator[tuple[int, "Span"]]:
        return ((start, self.part(start, size)) for start in range(0, self.size, size))

    def bytes(self) -> HostArray:
        assert self.block.mapped is not None
        return self.block.mapped[self.offset : self.offset + self.size]


class Heaps:
    """Makes and destroys blocks. It counts them itself, since some drivers never say no."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._sizes = device.description.heap_sizes
        self._used = [0] * len(self._sizes)
        self._ceilings = list(self._sizes)  # lower, once the driver has had no more to give
        self.heeds_budget = device.description.has(MEMORY_BUDGET)
        self.imports_refused = False
        self._blocks: dict[Block, int] = {}
        self._warned_of_spill = False

    def usage(self, types: list[MemoryType]) -> str:
        heaps = [
            f"{readable(self._used[heap])} of {readable(self._sizes[heap])}"
            for heap in dict.fromkeys(type_.heap for type_ in types)
        ]
        count = f"{len(self._blocks):,} of {self._device.limits.allocation_count:,} allocations"
        return ", ".join([*heaps, count])

    def create_block(self, size: int, type_: MemoryType) -> Block | None:
        """None if this type of memory cannot hold it."""
        heap, vk = type_.heap, self._device.vk
        if (
            self.heeds_budget
            and size <= self._available(heap)
            and size > (left := self._budget(heap))
        ):
            self._ceilings[heap] = self._used[heap] + left
        if (
            size > self._available(heap)
            or len(self._blocks) >= self._device.limits.allocation_count
        ):
            return None
        usage, flags = 0, vk.NULL
        if self._device.description.has(DEVICE_ADDRESS):
            usage = vk.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
            flags = vk.struct(
                "VkMemoryAllocateFlagsInfo", flags=vk.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT
            )
        try:
            block = self._create(size, type_, usage, vk.NULL, flags)
        except OutOfMemoryError:
            self._ceilings[heap] = self._used[heap] + size - 1
            return None
        if block is not None:
            self._blocks[block] = size
            self._used[heap] += size
        return block

    def free_bytes(self) -> int:
        """The bytes that arrays can still take without spilling to another heap."""
        return sum(
            min(self._available(heap), self._budget(heap) if self.heeds_budget else 2**63)
            for heap in self._device.description.own_heaps
        )

    def _available(self, heap: int) -> int:
        return self._ceilings[heap] - self._used[heap]

    def _budget(self, heap: int) -> int:
        """What the process can still take without making the system page out somebody's memory."""
        vk = self._device.vk
        budget = vk.struct("VkPhysicalDeviceMemoryBudgetPropertiesEXT")
        chain = vk.struct("VkPhysicalDeviceMemoryProperties2", pNext=budget)
        vk.vkGetPhysicalDeviceMemoryProperties2(self._device.description.handle, chain)
        return int(budget.heapBudget[heap] - budget.heapUsage[heap])

    def forget_refusals(self) -> None:
        """Lets each heap be tried in full again, since other programs may have freed memory."""
        self._ceilings = list(self._sizes)

    def import_block(self, address: int, size: int) -> Block | None:
        """A block over these pages of the host's. After one refusal, the driver is left alone."""
        if self.imports_refused or len(self._blocks) >= self._device.limits.allocation_count:
            return None
        try:
            block = self._import(address, size)
        except DeviceLostError:
            raise
        except Error as error:  # Drivers refuse with all sorts of codes, VK_ERROR_UNKNOWN too.
            _log.info("Host arrays will be copied, since the driver will not share one: %s", error)
            block = None
        if block is None:
            self.imports_refused = True
        else:
            self._blocks[block] = 0
        return block

    def _import(self, address: int, size: int) -> Block | None:
        device, vk = self._device, self._device.vk
        kind = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT
        pointer = vk.ffi.cast("void *", address)
        allowed = vk.struct("VkMemoryHostPointerPropertiesEXT")
        name = "vkGetMemoryHostPointerPropertiesEXT"
        vk.check(
            vk.device_procedure(device.handle, name)(device.handle, kind, pointer, allowed), name
        )
        for type_ in types_for_host(device.description):
            if (
                allowed.memoryTypeBits >> type_.type_index & 1
                and MemoryFlags.HOST_COHERENT in type_.flags
            ):
                return self._create(
                    size,
                    type_._replace(flags=type_.flags & ~MemoryFlags.HOST_VISIBLE),  # Do not map it.
                    0,
                    vk.struct("VkExternalMemoryBufferCreateInfo", handleTypes=kind),
                    vk.struct(
                        "VkImportMemoryHostPointerInfoEXT", handleType=kind, pHostPointer=pointer
                    ),
                )
        return None

    def _create(
        self, size: int, type_: MemoryType, usage: int, external: Any, allocation_chain: Any
    ) -> Block | None:
        """None if a buffer cannot have this type of memory."""
        device, vk = self._device, self._device.vk
        usage |= (
            vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
            | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        )
        with ExitStack() as undo:
            buffer = device.create(
                "Buffer", vk.struct("VkBufferCreateInfo", pNext=external, size=size, usage=usage)
            )
            undo.callback(device.destroy, "Buffer", buffer)
            needs = vk.get("vkGetBufferMemoryRequirements", device.handle, buffer)
            if not needs.memoryTypeBits >> type_.type_index & 1 or (external and needs.size > size):
                return None
            info = vk.struct(
                "VkMemoryAllocateInfo",
                pNext=allocation_chain,
                allocationSize=needs.size,
                memoryTypeIndex=type_.type_index,
            )
            memory = device.create("Memory", info)
            undo.callback(device.destroy, "Memory", memory)
            vk.call("vkBindBufferMemory", device.handle, buffer, memory, 0)
            block = Block(device, size, type_, buffer, memory)
            undo.pop_all()
        return block

    def destroy_block(self, block: Block) -> None:
        self._used[block.type.heap] -= self._blocks.pop(block)
        block.mapped = None
        self._device.destroy("Buffer", block.buffer)
        self._device.destroy("Memory", block.memory)

    def note_spill(self) -> None:
        if not self._warned_of_spill:
            self._warned_of_spill = True
            _log.warning(
                "The memory of %s is full. Further arrays go to system memory, which is slower.",
                self._device.description.info.name,
            )
