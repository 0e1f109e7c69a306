"""The backend interface on one Vulkan device."""

import struct
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from typing import Literal, cast

from .._backend import (
    Guards,
    KernelTime,
    Leader,
    Memory,
    Operands,
    Rule,
    Shape,
    Stats,
    Treatment,
    Update,
)
from .._dtypes import DType, HostArray
from .._errors import DeviceLostError, Error
from .._shaders.reflection import Buffer, Shader
from .._tape import tape_for
from .api import Api
from .blocks import Span
from .capture import VulkanCapture
from .chunks import geometry
from .commands import Command, Dispatch
from .description import Description
from .device import Device, exclusive
from .features import MEMORY_BUDGET
from .imports import ImportingUpdate, worth_importing
from .maths import VulkanMaths
from .memory import Pools
from .pipelines import Pipeline, Pipelines
from .pools import Storage, largest_block
from .queue import Queue
from .timestamps import Profiler
from .transfers import Transfers, copies, fills
from .update import VulkanUpdate
from .watchdog import cost_of_user_kernel


def _bound_span(storage: Storage, buffer: Buffer) -> Span:
    """Whole elements of the buffer's type, which may be words that hold narrower ones."""
    unit = 4 if buffer.scalar is None else min(4, int(buffer.scalar[1:]))
    return storage.spans[0].part(0, -(-storage.nbytes // unit) * unit)


class VulkanBackend:
    name: Literal["vulkan", "cpu"] = "vulkan"

    def __init__(self, vk: Api, description: Description) -> None:
        self.info = description.info
        self.geometry = geometry(description)
        self.largest_binding = largest_block(description.limits)
        self.device = Device(vk, description)
        try:
            self.queue = Queue(self.device)
        except Error:
            self.device.close()
            raise
        self.device.on_loss = self.queue.speeds.forget
        self.pools = Pools(self.device, self.queue)
        self.transfers = Transfers(self.device, self.queue, self.pools)
        self.pipelines = Pipelines(self.device)
        self.maths = VulkanMaths(self)

    def owns(self, memory: Memory) -> bool:
        return isinstance(memory, Storage) and memory.pool is self.pools.arrays

    def _capture(self) -> VulkanCapture | None:
        tape = tape_for(self)
        return None if tape is None else cast(VulkanCapture, tape.capture)

    def allocate(self, tensors: Sequence[tuple[Shape, DType]]) -> list[Storage]:
        """Call under the lock. The contents are undefined."""
        if (capture := self._capture()) is not None:
            return [capture.allocate(shape, dtype) for shape, dtype in tensors]
        return self.pools.allocate(self.pools.arrays, tensors)

    def enqueue(
        self, commands: Sequence[Command], used: Sequence[Storage], written: Sequence[Storage]
    ) -> None:
        """Call under the lock. During a capture, the commands are kept for its replays."""
        if (capture := self._capture()) is not None:
            capture.add(commands, used, written)
        else:
            self.queue.add(commands)
            self.queue.submit_if_full(sum(storage.nbytes for storage in used))

    @exclusive
    def upload(self, values: HostArray) -> Storage:
        """It happens at once, even during a capture."""
        (storage,) = self.pools.allocate(self.pools.arrays, [(values.shape, values.dtype)])
        self._write(storage, values)
        return storage

    @exclusive
    def empty(self, shape: Shape, dtype: DType) -> Storage:
        return self.allocate([(shape, dtype)])[0]

    def reshaped(self, memory: Storage, shape: Shape) -> Storage:
        return memory.alias(shape, memory.dtype)

    @exclusive
    def zeros(self, tensors: Sequence[tuple[Shape, DType]]) -> list[Storage]:
        storages = self.allocate(tensors)
        self.enqueue(fills(storages, 0), (), storages)
        return storages

    @exclusive
    def copy(self, source: Storage, target: Storage) -> None:
        self.enqueue(copies(source, target), [source], [target])

    @exclusive
    def fill(self, memories: Sequence[Storage], value: float) -> None:
        self.enqueue(fills(memories, value), (), memories)

    @exclusive
    def write(self, memory: Storage, values: HostArray, start: int = 0) -> None:
        if self._capture() is None:
            self._write(memory, values, start)
        elif values.size != memory.size:
            raise Error("state cannot be loaded inside a captured function")
        else:
            (constant,) = self.pools.allocate(self.pools.arrays, [(memory.shape, memory.dtype)])
            self._write(constant, values)
            self.enqueue(copies(constant, memory), [constant], [memory])

    def _write(self, storage: Storage, values: HostArray, start: int = 0) -> None:
        self.transfers.write(storage, values, start)
        self.transfers.bytes_uploaded += values.size * storage.dtype.itemsize
        self.queue.submit_if_full()

    @exclusive
    def read(self, memory: Storage, start: int = 0, stop: int | None = None) -> HostArray:
        values = self.transfers.read(memory, start, len(range(memory.size)[start:stop]))
        self.transfers.bytes_downloaded += values.nbytes
        return values

    @exclusive
    def host_view(self, memory: Storage) -> HostArray | None:
        return self.transfers.host_view(memory)

    @exclusive
    def prepare(
        self,
        rule: Rule | None,
        operands: Operands,
        treatments: Sequence[Treatment],
        guards: Guards,
        leader: Leader | None = None,
    ) -> Update:
        if rule is not None and worth_importing(self, operands):
            return ImportingUpdate(self, rule, treatments, guards)
        return VulkanUpdate(self, rule, operands, treatments, guards, leader)

    @exclusive
    def load_kernel(self, shader: Shader, constants: Mapping[int, bytes]) -> Pipeline:
        return self.pipelines.user(shader, constants)

    @exclusive
    def dispatch(
        self,
        pipeline: Pipeline,
        storages: Sequence[Storage],
        groups: Sequence[int],
        push: bytearray,
        workload: Hashable,
    ) -> None:
        """`storages` are for the shader's buffers, and then for its references.

        Each is bound at its own length, so that GLSL's length() is right. Calls of one size and
        with an equal `workload` are expected to take equally long.
        """
        shader = pipeline.shader
        buffers = shader.buffers + shader.references
        spans = [_bound_span(*pair) for pair in zip(storages, buffers, strict=True)]
        bindings, by_address = spans[: len(shader.buffers)], spans[len(shader.buffers) :]
        for reference, span in zip(shader.references, by_address, strict=True):
            struct.pack_into("=Q", push, reference.binding, span.block.address + span.offset)
        traffic = sum([span.size * span.block.seconds_per_byte for span in spans])
        cost = cost_of_user_kernel(shader, workload, groups, traffic)
        command = Dispatch(pipeline, bindings, groups, bytes(push), cost, by_address)
        written = compress(storages, (buffer.written for buffer in buffers))
        self.enqueue([command], storages, [*written])

    def begin_capture(self) -> VulkanCapture:
        return VulkanCapture(self)

    @exclusive
    def start_profile(self, times: dict[str, KernelTime]) -> None:
        if self.queue.profiler is not None:
            raise Error("a profile of this device is already open")
        self.queue.submit()
        self.queue.profiler = Profiler(self.queue.recorder, times)

    @exclusive
    def stop_profile(self) -> None:
        try:
            self.queue.finish()
            if self.queue.profiler is not None:
                self.queue.profiler.collect(self.queue.completed)
        finally:
            self.queue.profiler = None

    @exclusive
    def synchronize(self) -> None:
        self.queue.finish()

    def release_spare_memory(self) -> None:
        if self.device.can_be_entered():
            with suppress(DeviceLostError):  # The next use reports it; closing is always safe.
                self._release_spare_memory()

    @exclusive
    def _release_spare_memory(self) -> None:
        self.pools.release_spare()
        self.pools.heaps.heeds_budget = self.device.description.has(MEMORY_BUDGET)
        self._save_caches()

    def _save_caches(self) -> None:
        self.pipelines.save()
        self.queue.speeds.save()

    def shut_down(self) -> None:
        with self.device.lock:
            if self.device.refusal is None:
                self._save_caches()
        self.device.close()

    @exclusive
    def _catch_up(self) -> None:
        self.queue.poll()

    def stats(self) -> Stats:
        if self.device.can_be_entered():
            self._catch_up()
        return Stats(
            submits=self.queue.submitted,
            dispatches=self.queue.dispatches,
            bytes_uploaded=self.transfers.bytes_uploaded,
            bytes_downloaded=self.transfers.bytes_downloaded,
            bytes_allocated=self.pools.arrays.bytes_in_use + self.pools.mirrors.bytes_in_use,
        )
