"""The backend interface on one Vulkan device."""

from collections.abc import Sequence
from math import prod
from typing import Literal

from .._backend import Memory, Operands, Rule, Shape, Shared, Stats, Treatment, Update
from .._dtypes import DType, HostArray
from .._errors import Error
from .._shaders.reflection import Shader
from .api import Api
from .chunks import geometry
from .commands import Dispatch
from .description import Description
from .device import Device, exclusive
from .memory import Pools
from .pipelines import Pipeline, Pipelines
from .pools import Storage, largest_block
from .queue import Queue
from .transfers import Transfers
from .update import VulkanUpdate


class VulkanBackend:
    name: Literal["vulkan", "cpu"] = "vulkan"

    def __init__(self, vk: Api, description: Description) -> None:
        self.info = description.info
        self.geometry = geometry(description)
        self.largest_binding = largest_block(description.limits)
        self.device = Device(vk, description)
        try:
            self.queue = Queue(self.device, on_progress=lambda: self.pools.trim())
        except Error:
            self.device.close()
            raise
        self.pools: Pools = Pools(self.device, self.queue)
        self.transfers = Transfers(self.device, self.queue, self.pools)
        self.pipelines = Pipelines(self.device)

    def owns(self, memory: Memory) -> bool:
        return isinstance(memory, Storage) and memory.pool is self.pools.arrays

    @exclusive
    def upload(self, values: HostArray) -> Storage:
        (storage,) = self.pools.allocate(self.pools.arrays, [(values.shape, values.dtype)])
        self._write(storage, values)
        return storage

    @exclusive
    def zeros(self, tensors: Sequence[tuple[Shape, DType]]) -> list[Storage]:
        storages = self.pools.allocate(self.pools.arrays, tensors)
        self.transfers.zero(storages)
        self.queue.submit_if_full()
        return storages

    @exclusive
    def clone(self, memory: Storage) -> Storage:
        (storage,) = self.pools.allocate(self.pools.arrays, [(memory.shape, memory.dtype)])
        self.transfers.copy(memory, storage)
        self.queue.submit_if_full()
        return storage

    @exclusive
    def clear(self, memory: Storage) -> None:
        self.transfers.zero([memory])
        self.queue.submit_if_full()

    @exclusive
    def write(self, memory: Storage, values: HostArray) -> None:
        self._write(memory, values)

    def _write(self, storage: Storage, values: HostArray) -> None:
        self.transfers.write(storage, values)
        self.transfers.bytes_uploaded += storage.nbytes
        self.queue.submit_if_full()

    @exclusive
    def read(self, memory: Storage) -> HostArray:
        values = self.transfers.read(memory)
        self.transfers.bytes_downloaded += memory.nbytes
        return values

    @exclusive
    def prepare(self, rule: Rule, operands: Operands, treatments: Sequence[Treatment]) -> Update:
        row_floats = len(Shared._fields) + len(rule.scalars._fields)
        return VulkanUpdate(self, rule, operands, treatments, row_floats)

    def allocate_binding(self, shape: Shape, dtype: DType, what: str) -> Storage:
        """A table for a shader, which must not be split. The caller holds the lock."""
        if prod(shape) * dtype.itemsize > self.largest_binding:
            raise Error(f"{shape[0]:,} {what} do not fit in one buffer of {self.info.name}")
        return self.pools.allocate(self.pools.arrays, [(shape, dtype)])[0]

    @exclusive
    def load_kernel(self, shader: Shader) -> Pipeline:
        return self.pipelines.user(shader)

    @exclusive
    def dispatch(
        self, pipeline: Pipeline, storages: Sequence[Storage], groups: Sequence[int], push: bytes
    ) -> None:
        """Each tensor is bound at its own length, so that GLSL's length() is right."""
        bindings = [s.spans[0].part(0, -(-s.nbytes // 4) * 4) for s in storages]
        self.queue.add([Dispatch(pipeline, bindings, groups, push)])
        self.queue.submit_if_full(sum(span.size for span in bindings))

    @exclusive
    def synchronize(self) -> None:
        self.queue.finish()

    def release_spare_memory(self) -> None:
        if self.device.refusal is None:
            self._release_spare_memory()

    @exclusive
    def _release_spare_memory(self) -> None:
        self.pools.release_spare()

    def stats(self) -> Stats:
        return Stats(
            submits=self.queue.submitted,
            dispatches=self.queue.dispatches,
            bytes_uploaded=self.transfers.bytes_uploaded,
            bytes_downloaded=self.transfers.bytes_downloaded,
            bytes_allocated=self.pools.arrays.bytes_in_use + self.pools.mirrors.bytes_in_use,
        )
