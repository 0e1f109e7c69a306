"""A backend for dry runs. Its arrays have sizes and no values, and its operations do nothing."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from .._base.dtypes import HostArray
from .._base.tensor import UNALLOCATED, Tensor
from .._kernels.op import Op
from .._kernels.tuning import Choice, Tuning
from .._vulkan.description import Description
from .._vulkan.pools import largest_block, padded
from .._vulkan.shaders import shipped
from .cpu import CpuBackend
from .planner import Planner


class DryBackend(CpuBackend):
    """It counts bytes as the CPU does."""

    has_values = False

    def run(self, op: Op, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        for tensor in outputs:
            self._target(tensor)

    def _target(self, tensor: Tensor) -> Any:
        if (storage := tensor.storage).memory is UNALLOCATED:
            storage.memory = np.empty(0)  # It only tells when the bytes are free again.
            self._track(storage.memory, self._bytes_for(storage.nbytes))

    def _bytes_for(self, size: int) -> int:
        return size

    def write(self, tensor: Tensor, values: HostArray, start: int = 0) -> None:
        pass

    def read(self, tensor: Tensor, target: HostArray, start: int = 0) -> HostArray:
        target[...] = 0
        return target


class _Untried(Tuning):
    def is_right(self, choice: Choice[Any], name: str) -> bool:
        return True


class _Uncompiled:
    """Takes the place of a device's pipelines."""

    def shipped(self, name: str, constants: object) -> Any:
        shader = shipped(name)
        written = [buffer.written for buffer in shader.buffers + shader.references]
        return SimpleNamespace(shader=shader, is_written=written, is_read=[not x for x in written])


class DryVulkanBackend(Planner, DryBackend):
    """It chooses kernels and plans operations as the described device would."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.info, self.description = description.info, description  # type: ignore[assignment]
        self.largest_binding = largest_block(description.limits)
        self._start_planning(_Untried(description, cast(Any, None)), self.largest_binding)
        self.pipelines, self.chosen = _Uncompiled(), self.tuning.choose

    def _bytes_for(self, size: int) -> int:
        return padded(size)
