"""The backend interface on host memory."""

from collections.abc import Sequence
from typing import Literal
from weakref import WeakValueDictionary

import numpy as np

from .._backend import Guards, Leader, Memory, Operands, Rule, Shape, Stats, Treatment, Update
from .._dtypes import DType, HostArray
from .maths import CpuMaths
from .update import CpuUpdate


class CpuBackend:
    name: Literal["vulkan", "cpu"] = "cpu"
    info = None
    maths = CpuMaths()

    def __init__(self) -> None:
        self._live: WeakValueDictionary[int, HostArray] = WeakValueDictionary()

    def _track(self, memory: HostArray) -> HostArray:
        self._live[id(memory)] = memory
        return memory

    def owns(self, memory: Memory) -> bool:
        return isinstance(memory, np.ndarray)

    def upload(self, values: HostArray) -> HostArray:
        return self._track(values.copy())

    def empty(self, shape: Shape, dtype: DType) -> HostArray:
        return self._track(np.empty(shape, dtype))

    def reshaped(self, memory: HostArray, shape: Shape) -> HostArray:
        return memory.reshape(shape)

    def zeros(self, tensors: Sequence[tuple[Shape, DType]]) -> list[HostArray]:
        return [self._track(np.zeros(shape, dtype)) for shape, dtype in tensors]

    def copy(self, source: HostArray, target: HostArray) -> None:
        target[...] = source

    def fill(self, memories: Sequence[HostArray], value: float) -> None:
        for memory in memories:
            memory[...] = value

    def write(self, memory: HostArray, values: HostArray, start: int = 0) -> None:
        memory.reshape(-1)[start : start + values.size].reshape(values.shape)[...] = values

    def read(self, memory: HostArray, start: int = 0, stop: int | None = None) -> HostArray:
        return memory.reshape(-1)[start:stop].copy()

    def host_view(self, memory: HostArray) -> HostArray:
        return memory.reshape(-1)

    def prepare(
        self,
        rule: Rule | None,
        operands: Operands,
        treatments: Sequence[Treatment],
        guards: Guards,
        leader: Leader | None = None,
    ) -> Update:
        return CpuUpdate(rule, operands, treatments, guards, leader)

    def begin_capture(self) -> None:
        return None

    def synchronize(self) -> None:
        """All work is done by the time that its call returns."""

    def release_spare_memory(self) -> None:
        """Nothing is pooled."""

    def stats(self) -> Stats:
        live = (reference() for reference in self._live.valuerefs())
        return Stats(bytes_allocated=sum(memory.nbytes for memory in live if memory is not None))
