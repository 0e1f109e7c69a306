"""Moves bytes between the host and tensors: directly where it can, else through staging."""

from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._base.dtypes import HostArray
from .allocator import Pools
from .blocks import Span
from .command_buffers import Part
from .commands import Command, CopyBuffer, UpdateBuffer
from .description import MemoryFlags
from .logical_device import Device
from .pools import Allocation
from .queue import Queue

_STAGING_PIECE = 8 * 2**20
_STAGING_IN_FLIGHT = 32 * 2**20
# Up to this size, bytes travel more cheaply inside the command buffer than through staging.
_INLINE_BYTES = 4096
_INBOX_TURNS = 8  # The host can be this many replays ahead of the device.


def as_bytes(values: HostArray) -> HostArray:
    """A view of a contiguous array."""
    return values.reshape(-1).view(np.uint8)


class _SharedBytes:
    """The base of a NumPy array over mapped memory. It keeps the allocation alive."""

    def __init__(self, memory: Allocation, size: int) -> None:
        self._memory = memory
        self.__array_interface__ = memory.spans[0].bytes()[:size].__array_interface__


# An inbox takes a replay's scalars to their places with no command to record: the host writes them
# to mapped memory, and prebuilt commands copy them on. It has several of both, which take turns,
# since the device may still be reading the last.
Inbox = deque[tuple[list[Allocation], Part]]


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
        """As `write`, for tables. It needs no staging memory."""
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

    def new_inbox(self, targets: Sequence[Allocation]) -> Inbox:
        sizes, inbox = [sum(span.size for span in target.spans) for target in targets], Inbox()
        for _ in range(_INBOX_TURNS):
            sources = self._pools.allocate(self._pools.staging, sizes)
            copies = [
                CopyBuffer(*spans)
                for source, target in zip(sources, targets, strict=True)
                for spans in zip(source.spans, target.spans, strict=True)
            ]
            inbox.append((sources, Part(self._queue.recorder, copies, self._queue.speeds)))
        return inbox

    def post(self, inbox: Inbox, values: Iterable[Any]) -> Part:
        """Each value is a list of floats, or an array. Submit the result before the replay."""
        sources, copies = inbox[0]
        if copies.last_use > self._queue.completed:
            self._queue.wait(copies.last_use)
        for source, value in zip(sources, values, strict=True):
            if type(value) is list:
                data = array("f", value).tobytes()
            else:
                data = value.tobytes()
                self.bytes_uploaded += len(data)
            for block, offset, size in source.spans:
                block.write(offset, data[:size])
                data = data[size:]
        inbox.rotate()
        return copies

    def read(self, memory: Allocation, data: HostArray, start: int = 0) -> None:
        """Fills these bytes. The device copies later pieces while the host takes earlier ones."""
        under_way: deque[tuple[int, Allocation, HostArray]] = deque()

        def take_oldest() -> None:
            submission, staging, piece = under_way.popleft()
            self._queue.wait(submission)
            staging.spans[0].block.read(staging.spans[0].offset, piece)

        for part, span in memory.pieces(start, len(data)):
            if span.block.fast_to_read or memory.is_staging:
                self._queue.wait(span.block.last_use)
                span.block.read(span.offset, data[part])
                continue
            for first, source in span.parts(_STAGING_PIECE):
                if len(under_way) == _STAGING_IN_FLIGHT // _STAGING_PIECE - 1:
                    take_oldest()
                staging = self._stage(source.size)
                self._send(CopyBuffer(source, staging.spans[0]), staging)
                piece = data[part][first : first + source.size]
                under_way.append((staging.spans[0].block.last_use, staging, piece))
        while under_way:
            take_oldest()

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

    def _write_staged(self, target: Span, data: HostArray) -> None:
        staging = self._stage(target.size)
        staging.spans[0].block.write(staging.spans[0].offset, data)
        self._send(CopyBuffer(staging.spans[0], target), staging)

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
