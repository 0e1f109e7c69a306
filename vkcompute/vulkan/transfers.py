"""Moves bytes between the host and tensors: directly where it can, else through staging."""

from collections.abc import Iterable

import numpy as np

from .._dtypes import BYTE, HostArray
from .blocks import Span
from .commands import Command, Copy, Fill, Put
from .description import MemoryFlags
from .device import Device
from .memory import Pools
from .pools import Storage
from .queue import Queue

_STAGING_PIECE = 8 * 2**20
_STAGING_IN_FLIGHT = 32 * 2**20
# Up to this size, bytes travel more cheaply inside the command buffer than through staging.
_INLINE_BYTES = 4096


def as_bytes(values: HostArray) -> HostArray:
    """A view of a contiguous array."""
    return values.reshape(-1).view(np.uint8)


def joined(spans: Iterable[Span]) -> list[Span]:
    """The same bytes, with each run of neighbours as one span."""
    runs: list[Span] = []
    for span in spans:
        if runs and runs[-1].block is span.block and sum(runs[-1][1:]) == span.offset:
            runs[-1] = Span(span.block, runs[-1].offset, runs[-1].size + span.size)
        else:
            runs.append(span)
    return runs


def fills(storages: Iterable[Storage], value: float) -> list[Command]:
    return [Fill(span, value) for span in joined(s for storage in storages for s in storage.spans)]


def copies(source: Storage, target: Storage) -> list[Command]:
    return [Copy(*spans) for spans in zip(source.spans, target.spans, strict=True)]


class _Lent:
    """The base of a NumPy array over a tensor's mapped memory."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.__array_interface__ = storage.spans[0].bytes()[: storage.nbytes].__array_interface__


class Transfers:
    def __init__(self, device: Device, queue: Queue, pools: Pools) -> None:
        self._device = device
        self._queue = queue
        self._pools = pools
        self.bytes_uploaded = 0
        self.bytes_downloaded = 0

    def write(self, storage: Storage, values: HostArray, first: int = 0) -> None:
        """The caller may change `values` as soon as this returns."""
        data = as_bytes(np.ascontiguousarray(values, storage.dtype))
        self._queue.poll()
        for part, span in storage.pieces(first * storage.dtype.itemsize, len(data)):
            piece = data[part]
            if span.block.mapped is not None and self._queue.is_idle(span.block):
                self._write_mapped(span, piece)
            elif len(piece) <= _INLINE_BYTES:
                self._queue.add([Put(span, piece.tobytes())])
            else:
                for start, target in span.parts(_STAGING_PIECE):
                    self._write_staged(target, piece[start : start + target.size])

    def read(self, storage: Storage, first: int, count: int) -> HostArray:
        values = np.empty(count, storage.dtype)
        data = as_bytes(values)
        for part, span in storage.pieces(first * storage.dtype.itemsize, len(data)):
            piece = data[part]
            if span.block.fast_to_read:
                self._read_mapped(span, piece)
            else:
                for start, source in span.parts(_STAGING_PIECE):
                    self._read_staged(source, piece[start : start + source.size])
        return values

    def host_view(self, storage: Storage) -> HostArray | None:
        if not storage.spans:
            return np.empty(0, storage.dtype)
        span, *rest = storage.spans
        if rest or MemoryFlags.HOST_COHERENT not in span.block.type.flags:
            return None
        # The host reads a card's uncached memory far more slowly than it gets a copy.
        if not (span.block.fast_to_read or self._device.description.shares_memory):
            return None
        self._queue.wait(span.block.last_use)
        return np.asarray(_Lent(storage)).view(storage.dtype)

    def _write_mapped(self, span: Span, data: HostArray) -> None:
        span.bytes()[: len(data)] = data
        span.block.flush(span.offset, span.size)

    def _read_mapped(self, span: Span, data: HostArray) -> None:
        self._queue.wait(span.block.last_use)
        span.block.invalidate(span.offset, span.size)
        data[:] = span.bytes()[: len(data)]

    def _write_staged(self, target: Span, data: HostArray) -> None:
        staging = self._stage(target.size)
        self._write_mapped(staging.spans[0], data)
        self._send(Copy(staging.spans[0], target), staging)

    def _read_staged(self, source: Span, data: HostArray) -> None:
        staging = self._stage(source.size)
        self._send(Copy(source, staging.spans[0]), staging)
        self._read_mapped(staging.spans[0], data)

    def _send(self, copy: Command, staging: Storage) -> None:
        self._queue.add([copy], hold=staging)
        if staging.nbytes == _STAGING_PIECE:  # The device copies it while the host fills the next.
            self._queue.submit()
        else:
            self._queue.submit_if_full(staging.nbytes)

    def _stage(self, size: int) -> Storage:
        queue, pool = self._queue, self._pools.staging
        self._device.release_discarded()
        while pool.bytes_in_use + size > _STAGING_IN_FLIGHT and not queue.is_finished():
            queue.wait(queue.completed + 1)
            self._device.release_discarded()
        return self._pools.allocate(pool, [((size,), BYTE)])[0]
