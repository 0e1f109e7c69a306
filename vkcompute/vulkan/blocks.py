"""Blocks of Vulkan memory, and the count of what each heap holds."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import HostArray
from .._errors import OutOfMemoryError
from .api import WHOLE_SIZE, ImportRefusedError
from .description import MemoryFlags, MemoryType
from .device import Device
from .intervals import Intervals
from .memory_types import types_for_host
from .watchdog import seconds_per_byte

# The largest that any device may demand of a binding's offset or of a flushed range.
ALIGNMENT = 256

_log = logging.getLogger("vkcompute")


def readable(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size:,} bytes"


class Block:
    """One allocation with one buffer over all of it, mapped if it can be."""

    def __init__(self, device: Device, size: int, type_: MemoryType, buffer: Any, memory: Any):
        self.device = device
        self.size = size
        self.type = type_
        self.buffer = buffer
        self.memory = memory
        self.seconds_per_byte = seconds_per_byte(device.description, type_)
        self.fast_to_read = MemoryFlags.HOST_CACHED in type_.flags
        self._coherent = MemoryFlags.HOST_COHERENT in type_.flags
        self.mapped: HostArray | None = None
        if MemoryFlags.HOST_VISIBLE in type_.flags:
            address = device.vk.get("vkMapMemory", device.handle, memory, 0, WHOLE_SIZE, 0)
            self.mapped = np.frombuffer(device.vk.ffi.buffer(address, size), np.uint8)
        self.free = Intervals()
        self.free.add(0, size)
        self.bytes_in_use = 0
        self.last_use = 0  # the number of the last submission that touches it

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
        if size > self._sizes[type_.heap] - self._used[type_.heap]:
            return None
        block = self._create(size, type_, self._device.vk.NULL, self._device.vk.NULL)
        if block is not None:
            self._blocks[block] = size
            self._used[type_.heap] += size
        return block

    def import_block(self, address: int, size: int) -> Block | None:
        """A block over these pages of the host's. None if the driver will not have them."""
        device, vk = self._device, self._device.vk
        kind = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT
        pointer, allowed = (
            vk.ffi.cast("void *", address),
            vk.struct("VkMemoryHostPointerPropertiesEXT"),
        )
        name = "vkGetMemoryHostPointerPropertiesEXT"
        query = vk.ffi.cast(f"PFN_{name}", vk.vkGetDeviceProcAddr(device.handle, name.encode()))
        if query(device.handle, kind, pointer, allowed) != vk.VK_SUCCESS:
            return None
        for type_ in types_for_host(device.description):
            if (
                allowed.memoryTypeBits >> type_.type_index & 1
                and MemoryFlags.HOST_COHERENT in type_.flags
            ):
                block = self._create(
                    size,
                    type_._replace(flags=type_.flags & ~MemoryFlags.HOST_VISIBLE),  # Do not map it.
                    vk.struct("VkExternalMemoryBufferCreateInfo", handleTypes=kind),
                    vk.struct(
                        "VkImportMemoryHostPointerInfoEXT", handleType=kind, pHostPointer=pointer
                    ),
                )
                if block is not None:
                    self._blocks[block] = 0
                return block
        return None

    def _create(self, size: int, type_: MemoryType, external: Any, imported: Any) -> Block | None:
        device, vk = self._device, self._device.vk
        if len(self._blocks) >= device.limits.allocation_count:
            return None
        usage = (
            vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
            | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        )
        with ExitStack() as undo:
            try:
                buffer = device.create(
                    "Buffer",
                    vk.struct("VkBufferCreateInfo", pNext=external, size=size, usage=usage),
                )
                undo.callback(device.destroy, "Buffer", buffer)
                needs = vk.get("vkGetBufferMemoryRequirements", device.handle, buffer)
                if not needs.memoryTypeBits >> type_.type_index & 1 or (
                    imported and needs.size > size
                ):
                    return None
                info = vk.struct(
                    "VkMemoryAllocateInfo",
                    pNext=imported,
                    allocationSize=needs.size,
                    memoryTypeIndex=type_.type_index,
                )
                memory = device.create("Memory", info)
                undo.callback(device.destroy, "Memory", memory)
                vk.call("vkBindBufferMemory", device.handle, buffer, memory, 0)
                block = Block(device, size, type_, buffer, memory)
            except (OutOfMemoryError, ImportRefusedError):
                return None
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
