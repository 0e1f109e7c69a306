"""Moves bytes between the host and tensors: directly where it can, else through staging."""

import numpy as np

from .._base.dtypes import HostArray
from .allocator import Pools
from .blocks import Span
from .commands import Command, CopyBuffer, UpdateBuffer
from .description import MemoryFlags
from .logical_device import Device
from .pools import Allocation
from .queue import Queue

_STAGING_PIECE = 8 * 2**20
_STAGING_IN_FLIGHT = 32 * 2**20
# Up to this size, bytes travel more cheaply inside the command buffer than through staging.
_INLINE_BYTES = 4096


def as_bytes(values: HostArray) -> HostArray:
    """A view of a contiguous array."""
    return values.reshape(-1).view(np.uint8)


class _SharedBytes:
    """The base of a NumPy array over mapped memory. It keeps the allocation alive."""

    def __init__(self, memory: Allocation, size: int) -> None:
        self._memory = memory
        self.__array_interface__ = memory.spans[0].bytes()[:size].__array_interface__


class Transfers:
    def __init__(self, device: Device, queue: Queue, pools: Pools) -> None:
        self._device = device
        self._queue = queue
        self._pools = pools
        self.bytes_uploaded = 0
        self.bytes_downloaded = 0

    def write(self, memory: Allocation, data: HostArray, start: int = 0) -> None:
        """The caller may change these bytes as soon as this returns."""
        queue = self._queue
        if queue.completed < queue.submitted:
            queue.poll()
        for part, span in memory.pieces(start, len(data)):
            piece = data[part]
            if span.block.mapped is not None and span.block.last_use <= queue.completed:
                span.block.write(span.offset, piece)
            elif len(piece) <= _INLINE_BYTES:
                self._queue.add([UpdateBuffer(span, piece.tobytes())])
            else:
                for first, target in span.parts(_STAGING_PIECE):
                    self._write_staged(target, piece[first : first + target.size])

    def put(self, memory: Allocation, data: bytes) -> None:
        """As `write`, for scalars and tables. It needs no staging memory."""
        block, offset, size = memory.spans[0]
        if (
            block.mapped is not None
            and block.last_use <= self._queue.completed
            and len(data) <= size
        ):
            block.write(offset, data)
            return
        for part, span in memory.pieces(0, len(data)):
            piece, parts = data[part], span.parts(UpdateBuffer.LARGEST)
            self._queue.add(
                [UpdateBuffer(own, piece[first : first + own.size]) for first, own in parts]
            )

    def read(self, memory: Allocation, data: HostArray, start: int = 0) -> None:
        """Fills these bytes."""
        for part, span in memory.pieces(start, len(data)):
            piece = data[part]
            if span.block.fast_to_read or memory.is_staging:
                self._read_mapped(span, piece)
            else:
                for first, source in span.parts(_STAGING_PIECE):
                    self._read_staged(source, piece[first : first + source.size])

    def shared_bytes(self, memory: Allocation, size: int) -> HostArray | None:
        """The bytes where they lie, once the work on them is done, if the host can use them so."""
        span, *rest = memory.spans
        if rest or MemoryFlags.HOST_COHERENT not in span.block.type.flags:
            return None
        # The host reads a card's uncached memory far more slowly than it gets a copy.
        if not (span.block.fast_to_read or self._device.description.shares_memory):
            return None
        self._queue.wait(span.block.last_use)
        return np.asarray(_SharedBytes(memory, size))

    def _read_mapped(self, span: Span, data: HostArray) -> None:
        self._queue.wait(span.block.last_use)
        span.block.read(span.offset, data)

    def _write_staged(self, target: Span, data: HostArray) -> None:
        staging = self._stage(target.size)
        staging.spans[0].block.write(staging.spans[0].offset, data)
        self._send(CopyBuffer(staging.spans[0], target), staging)

    def _read_staged(self, source: Span, data: HostArray) -> None:
        staging = self._stage(source.size)
        self._send(CopyBuffer(source, staging.spans[0]), staging)
        self._read_mapped(staging.spans[0], data)

    def _send(self, copy: Command, staging: Allocation) -> None:
        self._queue.add([copy], hold=staging)
        if staging.spans[0].size == _STAGING_PIECE:
            # The device copies it while the host fills the next.
            self._queue.submit()
        else:
            self._queue.submit_if_full(staging.spans[0].size)

    def _stage(self, size: int) -> Allocation:
        queue, pool = self._queue, self._pools.staging
        self._device.release_discarded()
        while pool.bytes_in_use + size > _STAGING_IN_FLIGHT and not queue.is_finished():
            queue.wait(queue.completed + 1)
            self._device.release_discarded()
        return self._pools.allocate(pool, [size])[0]
