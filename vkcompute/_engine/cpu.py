"""The backend on host memory. It runs each operation's NumPy form, and records nothing."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from .._base.device_info import Stats
from .._base.dtypes import FLOAT64, IOTA, ElementType, HostArray, element_type
from .._base.finalizers import Finalizers
from .._base.tensor import UNALLOCATED, Shape, Storage, Tensor, dense, empty, strided_view
from .._kernels.nf4 import Quantized
from .._kernels.op import Op
from .backend import Backend
from .trace import Supply


def host_array(tensor: Tensor) -> HostArray:
    """The elements of a tensor on the CPU, with no copy."""
    if (known := getattr(tensor, "array", None)) is not None:
        return cast(HostArray, known)
    memory, layout = tensor.storage.memory, tensor.layout
    if layout.type is IOTA:
        return strided_view(np.arange(layout.end, dtype=np.int32), layout)
    if layout.type.block_elements > 1:
        return cast(HostArray, Quantized(memory, layout))  # Only products meet these.
    if not layout.size:
        return np.empty(layout.shape, layout.type.dtype)
    if not tensor.whole:
        return strided_view(memory, layout)
    values: HostArray = memory if memory.shape == layout.shape else memory.reshape(layout.shape)
    tensor.array = values
    return values


class CpuBackend(Backend):
    name, info, scalar_type = "cpu", None, FLOAT64

    def __init__(self) -> None:
        self._finalizers = Finalizers()
        self._bytes = self._peak_bytes = 0

    def wrap(self, values: HostArray) -> Tensor:
        """A tensor that shares these contiguous values."""
        layout = dense(values.shape, element_type(values.dtype))
        return Tensor(Storage(self, values.nbytes, values), layout)

    def run(self, op: Op, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        targets = [self._target(x) if type(x) is Tensor else x for x in outputs]
        op.on_cpu(targets, [host_array(x) if type(x) is Tensor else x for x in inputs])

    def _target(self, tensor: Tensor) -> HostArray:
        storage, layout = tensor.storage, tensor.layout
        if storage.memory is UNALLOCATED:
            shape = layout.shape if tensor.whole else storage.nbytes // layout.type.itemsize
            storage.memory = np.empty(shape, layout.type.dtype)
            self._track(storage.memory, storage.nbytes)
        return host_array(tensor)

    def _track(self, memory: HostArray, size: int) -> None:
        self._finalizers.run()
        self._finalizers.add(memory, self._count, -size)
        self._count(size)

    def _count(self, more_bytes: int) -> None:
        self._bytes += more_bytes
        if self._bytes > self._peak_bytes:
            self._peak_bytes = self._bytes

    def allocate(
        self, forms: Sequence[tuple[Shape, ElementType]], for_reading: bool = False
    ) -> list[Tensor]:
        tensors = [empty(self, *form) for form in forms]
        for tensor in tensors:
            self._target(tensor)
        return tensors

    def fed(self, shape: Shape, type_: ElementType, supply: Supply) -> Tensor:
        return self.wrap(np.array(supply(None), type_.dtype).reshape(shape))

    def write(self, tensor: Tensor, values: HostArray, start: int = 0) -> None:
        if values.size:
            flat = tensor.storage.memory.reshape(-1)
            flat[start : start + values.size].reshape(values.shape)[...] = values

    def read(self, tensor: Tensor, target: HostArray, start: int = 0) -> HostArray:
        flat = tensor.storage.memory.reshape(-1)
        target[...] = flat[start : start + target.size].reshape(target.shape)
        return target

    def share(self, tensor: Tensor) -> HostArray:
        return host_array(tensor)

    def synchronize(self) -> None:
        """All work is done by the time that its call returns."""

    def release_spare_memory(self) -> None:
        """Nothing is pooled."""

    def stats(self) -> Stats:
        self._finalizers.run()
        return Stats(bytes_allocated=self._bytes, peak_bytes=self._peak_bytes)

    def reset_peak(self) -> None:
        self._peak_bytes = self.stats().bytes_allocated


CPU = CpuBackend()
