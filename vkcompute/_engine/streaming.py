"""Passes NumPy arrays through work on a Vulkan device, a wave at a time.

An array is copied to a mirror, in memory that both the host and the shaders can reach. A shader
reads and writes each element once, so on a discrete card it crosses the bus no more often than a
copy to the card's own memory would, and takes none of that memory. Large arrays pass through a few
slots: the host empties and fills one while the device works on the others.

A software driver instead imports a large array's own pages, for one run only, since the caller may
free them afterwards. A GPU's driver would have to pin and map them anew each time.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from math import prod
from typing import NamedTuple, cast

import numpy as np

from .._base.dtypes import HostArray, element_type, shader_type
from .._base.slices import WRITE_ALIGNMENT
from .._base.tensor import Layout, Storage, Tensor, dense, empty
from .._base.threads import copy_into
from .._kernels.update.rule import Columns
from .._vulkan.blocks import ALIGNMENT, Block, Span
from .._vulkan.features import HOST_IMPORT
from .._vulkan.logical_device import exclusive
from .._vulkan.pools import Allocation, padded
from .._vulkan.queue import retry
from .recording import RecordedFunction, stand_in
from .trace import values_of
from .vulkan import VulkanBackend

_ONE_WAVE_BYTES = 32 * 2**20
_WAVE_BYTES = 8 * 2**20
_SLOTS = 3
# An import costs about as much as copying this.
_LEAST_IMPORT = 2**20
_VEC4_BYTES = 16

Place = tuple[int, int]  # a column, and a tensor in it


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


def import_candidates(backend: VulkanBackend, columns: Columns) -> list[Place]:
    """The arrays whose layouts allow an import. Shaders move whole vec4s."""
    description = backend.device.description
    if (
        description.info.kind != "software"
        or not description.has(HOST_IMPORT)
        or backend.largest_binding < 4 * description.host_pointer_alignment
    ):
        return []
    sizes = {
        (column, tensor): x.nbytes
        for column, operands in enumerate(columns)
        for tensor, x in enumerate(operands)
        if type(x) is np.ndarray
        and x.nbytes >= _LEAST_IMPORT
        and x.flags.c_contiguous
        and x.size % 4 == 0
        and element_type(x.dtype).is_shader_float
    }
    return [*sizes] if sum(sizes.values()) >= _LEAST_IMPORT * len(columns[0]) else []


def importable(
    backend: VulkanBackend, columns: Columns, candidates: list[Place]
) -> frozenset[Place]:
    aligned = [(i, j) for i, j in candidates if columns[i][j].ctypes.data % _VEC4_BYTES == 0]
    return frozenset(() if backend.pools.heaps.imports_refused else aligned)


class _Mirror:
    """Stands in for the elements of one array from `start` to `stop`, at a layout in a slot."""

    def __init__(self, place: Place, array: HostArray, start: int, layout: Layout) -> None:
        self.column, self._tensor = place
        self._start, self._stop, self._layout = start, start + layout.size, layout
        self._shape = array.shape if layout.size == array.size else None
        self.nbytes = layout.size * layout.type.itemsize

    def attach(self, slot: HostArray) -> None:
        first = self._layout.offset * self._layout.type.itemsize
        values = slot[first : first + self.nbytes].view(self._layout.type.dtype)
        self._values = values if self._shape is None else values.reshape(self._shape)

    def load(self, columns: Columns) -> None:
        array = columns[self.column][self._tensor]
        if self._shape is not None:
            copy_into(self._values, array)
        else:
            for part, own in self._pairs(array):
                copy_into(own, part)

    def store(self, columns: Columns) -> None:
        array = columns[self.column][self._tensor]
        if self._shape is not None:
            copy_into(array, self._values)
        else:
            for part, own in self._pairs(array):
                copy_into(part, own)

    def _pairs(self, array: HostArray) -> Iterator[tuple[HostArray, HostArray]]:
        done = 0
        for view in _views(array, self._start, self._stop):
            yield view, self._values[done : done + view.size].reshape(view.shape)
            done += view.size


class Wave:
    """Stretches of some tensors. `columns` has stand-ins for their operands, all on the device."""

    def __init__(self, slot: int, own_slot: Storage, column_count: int) -> None:
        self.slot = slot
        self.arguments = [own_slot]  # of its recordings
        self.sources: list[tuple[Place, slice]] = []  # of the arguments after the first
        self.stretches: list[tuple[int, int, int]] = []  # a tensor, a start and a stop
        self.columns: list[list[Tensor | None]] = [[] for _ in range(column_count)]
        self.mirrors: list[_Mirror] = []


class Pass(NamedTuple):
    """A recording for each wave, over its columns, and the columns that they read and write."""

    recordings: Sequence[RecordedFunction]
    reads: Collection[int]
    writes: Collection[int]


class Stream:
    """The waves for columns of given layouts. It keeps the device tensors outside `varying` ones.

    A tensor's operands all have as many elements as its first, but for those in `blocked` columns,
    which have one for each block of 256.
    """

    def __init__(
        self,
        backend: VulkanBackend,
        columns: Columns,
        varying: Collection[int],
        blocked: range,
        imported: frozenset[Place],
    ) -> None:
        self.device, self._backend, self.imported = backend.device, backend, imported
        self._varying, self._blocked, self._attached_to = varying, blocked, cast(object, None)
        widths: list[dict[int, int]] = [{} for _ in columns[0]]
        for column, operands in enumerate(columns):
            for tensor, x in enumerate(operands):
                if type(x) is np.ndarray and (column, tensor) not in imported:
                    widths[tensor][column] = shader_type(x.dtype).itemsize
        sizes = [x.size for x in columns[0]]
        total = sum(
            padded(n * w) for n, own in zip(sizes, widths, strict=True) for w in own.values()
        )
        largest = backend.largest_binding
        one_wave = total <= min(_ONE_WAVE_BYTES, largest)
        self._slot_sizes = [total] if one_wave else [min(_WAVE_BYTES, largest)] * _SLOTS
        self.mirrored = {(column, tensor) for tensor, own in enumerate(widths) for column in own}
        # With the rest of its first and last pages, an import still fits in one block.
        longest = (largest - 2 * self.device.description.host_pointer_alignment) // 4
        used, slot_size = 0, self._slot_sizes[0]
        self.waves = [Wave(0, Storage(backend, slot_size, None), len(columns))]
        for tensor, (end, own) in enumerate(zip(sizes, widths, strict=True)):
            start = 0
            while start < end:
                stop = min(end, start + longest // ALIGNMENT * ALIGNMENT) if imported else end
                if used + sum(padded((stop - start) * w) for w in own.values()) > slot_size:
                    stop = start + (slot_size - used) // sum(own.values()) // ALIGNMENT * ALIGNMENT
                if stop == start:
                    own_slot = Storage(backend, slot_size, None)
                    self.waves.append(Wave(len(self.waves) % _SLOTS, own_slot, len(columns)))
                    used = 0
                else:
                    used, start = self._add_stretch(columns, tensor, start, stop, used), stop

    def _add_stretch(self, columns: Columns, tensor: int, start: int, stop: int, used: int) -> int:
        """Returns how much of the wave's slot is then used."""
        wave, backend = self.waves[-1], self._backend
        wave.stretches.append((tensor, start, stop))
        for column, stand_ins in enumerate(wave.columns):
            x, place, own = columns[column][tensor], (column, tensor), None
            if place in self.mirrored:
                type_ = shader_type(x.dtype)
                layout = dense((stop - start,), type_, used // type_.itemsize)
                wave.mirrors.append(_Mirror(place, x, start, layout))
                own = Tensor(wave.arguments[0], layout, False)
                used += padded(wave.mirrors[-1].nbytes)
            elif place in self.imported:
                own = empty(backend, (stop - start,), element_type(x.dtype))
            elif x is not None:
                unit = WRITE_ALIGNMENT if column in self._blocked else 1
                own = x.at(dense((-(-(stop - start) // unit),), x.layout.type, start // unit))
            if own is not None and place not in self.mirrored and column in self._varying:
                own = stand_in(own)
                wave.arguments.append(own.storage)
                wave.sources.append((place, slice(start, stop)))
            stand_ins.append(own)
        return used

    @exclusive
    def run(self, columns: Columns, passes: Sequence[Pass], argument: object) -> bool:
        """Returns False, with nothing done, if the driver refuses an import."""
        backend, queue = self._backend, self._backend.queue
        if self.imported or any(
            m.column in passes[-1].writes for w in self.waves for m in w.mirrors
        ):
            # A wait for the results cannot be interrupted, so it must not include earlier work.
            queue.wait(queue.submitted)
        memories = backend.pools.allocate(backend.pools.mirrors, self._slot_sizes)
        slots = [Storage(backend, *pair) for pair in zip(self._slot_sizes, memories, strict=True)]
        if self._attached_to != (addresses := [memory.addresses for memory in memories]):
            for wave in self.waves:
                for mirror in wave.mirrors:
                    mirror.attach(memories[wave.slot].spans[0].bytes())
            self._attached_to = addresses
        blocks: list[Block] = []
        try:
            arguments = [
                self._arguments(wave, columns, slots[wave.slot], blocks) for wave in self.waves
            ]
            if backend.pools.heaps.imports_refused and self.imported:
                return False
            for pass_ in passes:
                for recording, storages in zip(pass_.recordings, arguments, strict=True):
                    recording.bind(storages)
            _Run(backend, self.waves, columns, memories, arguments, argument).go_through(passes)
            return True
        finally:
            retry(partial(queue.wait, max((block.last_use for block in blocks), default=0)))
            for block in blocks:
                backend.pools.heaps.destroy_block(block)

    def _arguments(
        self, wave: Wave, columns: Columns, slot: Storage, blocks: list[Block]
    ) -> list[Storage]:
        storages = [slot]
        for (column, tensor), part in wave.sources:
            x = columns[column][tensor]
            own = x.storage if type(x) is Tensor else self._import(x.reshape(-1)[part], blocks)
            storages.append(own or slot)
        return storages

    def _import(self, values: HostArray, blocks: list[Block]) -> Storage | None:
        alignment = self.device.description.host_pointer_alignment
        offset = values.ctypes.data % alignment
        pages = -(-(offset + values.nbytes) // alignment) * alignment
        block = self._backend.pools.heaps.import_block(values.ctypes.data - offset, pages)
        if block is None:
            return None
        blocks.append(block)
        return Storage(
            self._backend, values.nbytes, Allocation([Span(block, offset, values.nbytes)])
        )


class _Run:
    """One run of a stream. Once a wave has changed anything, the rest has to follow."""

    def __init__(
        self,
        backend: VulkanBackend,
        waves: Sequence[Wave],
        columns: Columns,
        slots: Sequence[Allocation],
        arguments: Sequence[Sequence[Storage]],
        argument: object,
    ) -> None:
        self._backend, self._waves, self._columns, self._slots = backend, waves, columns, slots
        self._arguments, self._argument = arguments, argument
        self._last_submissions = [0] * len(slots)

    def go_through(self, passes: Sequence[Pass]) -> None:
        count, slots = len(self._waves), len(self._slots)
        for pass_ in passes:
            for index in range(count + slots):
                if index >= slots and pass_.writes:
                    retry(partial(self._collect, pass_, self._waves[index - slots]))
                if index < count:
                    launch = partial(self._launch, pass_, index)
                    if index and pass_.writes:
                        retry(launch)
                    else:
                        launch()

    def _launch(self, pass_: Pass, index: int) -> None:
        wave, recording, queue = self._waves[index], pass_.recordings[index], self._backend.queue
        if mirrors := [mirror for mirror in wave.mirrors if mirror.column in pass_.reads]:
            queue.wait(self._last_submissions[wave.slot])
            with np.errstate(all="ignore"):
                for mirror in mirrors:
                    mirror.load(self._columns)
            block, offset, size = self._slots[wave.slot].spans[0]
            block.flush(offset, size)
            self._backend.transfers.bytes_uploaded += sum([mirror.nbytes for mirror in mirrors])
        values = values_of(recording.feeds, self._argument)
        recording.submit(self._arguments[index], values, hold=(self._slots, recording.staging))
        self._last_submissions[wave.slot] = queue.submitted

    def _collect(self, pass_: Pass, wave: Wave) -> None:
        if mirrors := [mirror for mirror in wave.mirrors if mirror.column in pass_.writes]:
            self._backend.queue.wait(self._last_submissions[wave.slot])
            block, offset, size = self._slots[wave.slot].spans[0]
            block.invalidate(offset, size)
            for mirror in mirrors:
                mirror.store(self._columns)
            self._backend.transfers.bytes_downloaded += sum([mirror.nbytes for mirror in mirrors])
