"""Stand-ins for host arrays, in memory that both the host and the shaders can reach.

A shader reads and writes each element once, so on a discrete card it crosses the bus no more often
than a copy to the card's own memory would, and takes none of that memory. Large arrays pass through
a few slots in waves: the host empties and fills one slot while the device works on the others.
"""

from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._backend import GRADIENTS, Memory, Operands
from .._dtypes import BYTE, HostArray, shader_dtype
from .blocks import ALIGNMENT, Span
from .pools import padded

if TYPE_CHECKING:
    from .backend import VulkanBackend

_ONE_WAVE_BYTES = 32 * 2**20
_WAVE_BYTES = 8 * 2**20
_SLOTS = 3


def _views(array: HostArray, start: int, stop: int) -> Iterator[HostArray]:
    """A few views that cover these elements in row-major order, whatever the strides."""
    if array.flags.c_contiguous or array.ndim == 1:
        yield array.reshape(-1)[start:stop]
        return
    row = prod(array.shape[1:])
    while start < stop:
        index, skipped = divmod(start, row)
        if skipped or stop - start < row:
            count = min(row - skipped, stop - start)
            yield from _views(array[index], skipped, skipped + count)
        else:
            count = (stop - start) // row * row
            yield array[index : index + count // row]
        start += count


class Mirror:
    """Stands in for the elements of one operand from `start` to `stop`."""

    def __init__(
        self, place: tuple[int, int], array: HostArray, start: int, stop: int, room: Span
    ) -> None:
        self.column, self._tensor = place
        self._start, self._stop = start, stop
        self.dtype = shader_dtype(array.dtype)
        self.nbytes = (stop - start) * self.dtype.itemsize
        self.span = room.part(0, padded(self.nbytes))
        self._values = self.span.bytes()[: self.nbytes].view(self.dtype)
        self._whole = self._values.reshape(array.shape) if stop - start == array.size else None

    def from_element(self, element: int) -> Span:
        return self.span.part((element - self._start) * self.dtype.itemsize, self.span.size)

    def _pairs(self, array: HostArray) -> Iterator[tuple[HostArray, HostArray]]:
        done = 0
        for view in _views(array, self._start, self._stop):
            yield view, self._values[done : done + view.size].reshape(view.shape)
            done += view.size

    def load(self, operands: Operands) -> None:
        array = operands[self.column][self._tensor]
        if self._whole is not None:
            self._whole[...] = array
        else:
            for view, own in self._pairs(array):
                own[...] = view

    def store(self, operands: Operands) -> None:
        array = operands[self.column][self._tensor]
        if self._whole is not None:
            array[...] = self._whole
        else:
            for view, own in self._pairs(array):
                view[...] = own


class Stretch(NamedTuple):
    """Some of a tensor's elements, and their operands, with mirrors in place of host arrays."""

    tensor: int
    start: int
    stop: int
    memories: list[Memory]


class Wave(NamedTuple):
    slot: int
    stretches: list[Stretch]
    mirrors: list[Mirror]

    @property
    def gradients(self) -> list[Mirror]:
        return [mirror for mirror in self.mirrors if mirror.column == GRADIENTS]

    @property
    def results(self) -> list[Mirror]:
        return [mirror for mirror in self.mirrors if mirror.column != GRADIENTS]


def _host_widths(memories: tuple[Memory, ...]) -> dict[int, int]:
    return {
        column: shader_dtype(memory.dtype).itemsize
        for column, memory in enumerate(memories)
        if isinstance(memory, np.ndarray)
    }


def plan_waves(backend: "VulkanBackend", operands: Operands) -> tuple[list[Wave], list[Memory]]:
    """The waves, in order, and the slots that they use. Without host arrays there is no slot."""
    tensors = [(memories, _host_widths(memories)) for memories in zip(*operands, strict=True)]
    total = sum(padded(m[GRADIENTS].size * w) for m, widths in tensors for w in widths.values())
    if total <= min(_ONE_WAVE_BYTES, backend.largest_binding):
        sizes = [total] * (total > 0)
    else:
        sizes = [min(_WAVE_BYTES, backend.largest_binding)] * _SLOTS
    pools = backend.pools
    slots = pools.allocate(pools.mirrors, [((size,), BYTE) for size in sizes])

    waves, used = [Wave(0, [], [])], 0
    for tensor, (memories, widths) in enumerate(tensors):
        start, end = 0, memories[GRADIENTS].size
        while start < end:
            stop = end
            if widths and used + sum(padded((end - start) * w) for w in widths.values()) > sizes[0]:
                stop = start + (sizes[0] - used) // sum(widths.values()) // ALIGNMENT * ALIGNMENT
            if stop == start:
                waves.append(Wave(len(waves) % _SLOTS, [], []))
                used = 0
                continue
            wave, own = waves[-1], list(memories)
            for column in widths:
                room = slots[wave.slot].spans[0].part(used, sizes[0])
                own[column] = Mirror((column, tensor), memories[column], start, stop, room)
                wave.mirrors.append(own[column])
                used += own[column].span.size
            wave.stretches.append(Stretch(tensor, start, stop, own))
            start = stop
    return waves, slots
