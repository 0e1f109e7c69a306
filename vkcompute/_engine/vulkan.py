"""The backend on one Vulkan device. It plans an operation once, and queues its commands."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._base.device_info import DeviceInfo
from .._base.dtypes import FLOAT32, ElementType, HostArray, element_type
from .._base.finalizers import Registry
from .._base.tensor import UNALLOCATED, Layout, Shape, Tensor, empty, strided, strided_view
from .._kernels.nf4 import Quantized
from .._kernels.op import Op
from .._kernels.plan import Plan, TunedGpu
from .._kernels.tuning import Choice, Trial, Tuning
from .._vulkan.api import Api
from .._vulkan.commands import Command
from .._vulkan.description import Description
from .._vulkan.logical_device import exclusive
from .._vulkan.transfers import as_bytes
from .backend import Backend
from .cache import Cache
from .planner import Planner
from .workspace import Workspace


class VulkanBackend(TunedGpu, Planner, Backend):
    name, scalar_type = "vulkan", FLOAT32
    info: DeviceInfo

    def __init__(self, vk: Api, description: Description) -> None:
        super().__init__(vk, description)
        self.info = description.info
        self._start_planning(Tuning(description, self._try), self.largest_binding)
        self._caches = Registry[Cache[Any]]()
        self.pools.on_shortage = self._shrink_caches

    def new_cache(self, capacity: int, workspace: Any = None) -> Cache[Any]:
        self._caches.add(cache := Cache[Any](capacity, workspace or Workspace(self)))
        return cache

    def _shrink_caches(self) -> None:
        for cache in self._caches.members():
            cache.shrink()

    @exclusive
    def retune(self, winners: dict[str, str]) -> None:
        """From now on it uses these candidates, by the names of their choices."""
        self.tuning.winners = winners
        self._cached_plan.cache_clear()
        for cache in self._caches.members():
            cache.discard(lambda _: True)

    @exclusive
    def usable(self, choice: Choice[Any]) -> dict[str, bool]:
        """Whether each of its candidates that the device can run gives right results."""
        return {name: self.tuning.is_right(choice, name) for name in self.tuning.candidates(choice)}

    @exclusive
    def chosen(self, choice: Choice[Any]) -> Any:
        return self.tuning.choose(choice)

    def _try(self, trial: Trial) -> list[HostArray]:
        """Runs it in the middle of planning something else, and so under the lock."""
        # The memory may still hold the same results, from another candidate.
        results = [np.full_like(x, np.nan) for x in trial.expected]
        outputs, inputs = ([*map(self._for_a_trial, own)] for own in (results, trial.inputs))
        plan = self.plan(trial.op, outputs, inputs, is_trial=True)
        self.run_under_lock(trial.op, outputs, inputs, plan)
        for target, result in zip(outputs, results, strict=True):
            self.transfers.read(target.storage.memory, as_bytes(result.ravel("K")), 0)
        return results

    def _for_a_trial(self, operand: Any) -> Any:
        values = operand.blocks if type(operand) is Quantized else operand
        if type(values) is not np.ndarray:
            return operand
        (tensor,) = self._allocate([(values.shape, element_type(values.dtype))])
        self.transfers.write(tensor.storage.memory, as_bytes(values.ravel("K")))
        if type(operand) is Quantized:
            return tensor.at(operand.layout)
        strides = tuple(stride // values.itemsize for stride in values.strides)
        return tensor.at(strided(values.shape, strides, 0, tensor.layout.type))

    def _new_plan(self, op: Op, output_count: int, *layouts: Layout | None) -> Plan:
        outputs, pool = layouts[:output_count], self.pools.arrays
        size = max([x.end * x.type.itemsize for x in outputs if x], default=0)
        if size > pool.capacity:  # Planning takes time in proportion to the size.
            raise pool.out_of_memory(size)
        return super()._new_plan(op, output_count, *layouts)

    def run_under_lock(
        self, op: Op, outputs: Sequence[Any], inputs: Sequence[Any], plan: Plan | None = None
    ) -> None:
        plan, pools, size = plan or self.plan(op, outputs, inputs), self.pools, 0
        for target in outputs:
            if (storage := target.storage).memory is UNALLOCATED:
                storage.memory = pools.allocate_array(storage.nbytes)
        operands = []
        for x in (*outputs, *inputs):
            if type(x) is Tensor:
                size += x.storage.nbytes
                x = x.storage.memory
            operands.append(x)
        if plan.scratch:
            operands += pools.allocate(pools.arrays, plan.scratch)
        commands: list[Command] = []
        for emit in plan.emitters:
            commands += emit(operands)
        self.queue.add(commands)
        self.queue.submit_if_full(size)

    run: Any = exclusive(run_under_lock)

    def _allocate(
        self, forms: Sequence[tuple[Shape, ElementType]], for_reading: bool = False
    ) -> list[Tensor]:
        tensors, pools = [empty(self, *form) for form in forms], self.pools
        pool, sizes = pools.mirrors if for_reading else pools.arrays, [x.nbytes for x in tensors]
        for tensor, memory in zip(tensors, pools.allocate(pool, sizes), strict=True):
            tensor.storage.memory = memory
        return tensors

    allocate: Any = exclusive(_allocate)

    @exclusive
    def write(self, tensor: Tensor, values: HostArray, start: int = 0) -> None:
        if values.size:
            data = as_bytes(np.ascontiguousarray(values, tensor.dtype))
            self.transfers.write(tensor.storage.memory, data, start * tensor.dtype.itemsize)
            self.transfers.bytes_uploaded += len(data)
            self.queue.submit_if_full()

    @exclusive
    def read(self, tensor: Tensor, target: HostArray, start: int = 0) -> HostArray:
        memory = tensor.storage.memory
        self.transfers.read(memory, as_bytes(target), start * target.itemsize)
        self.transfers.bytes_downloaded += 0 if memory.is_staging else target.nbytes
        if self.flag.may_be_set:
            self.flag.raise_if_set()
        return target

    @exclusive
    def share(self, tensor: Tensor) -> HostArray | None:
        if not tensor.size:
            return np.empty(tensor.shape, tensor.dtype)
        data = self.transfers.shared_bytes(tensor.storage.memory, tensor.storage.nbytes)
        if self.flag.may_be_set:
            self.flag.raise_if_set()
        return None if data is None else strided_view(data.view(tensor.dtype), tensor.layout)

    @exclusive
    def synchronize(self) -> None:
        self.queue.wait(self.queue.submitted + 1)  # As `finish`, which would be one more call.
        if self.flag.may_be_set:
            self.flag.raise_if_set()
