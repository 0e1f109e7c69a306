"""Large host arrays, updated where they lie, on software drivers.

The pages around an array are imported for one step only. Between steps the caller may free them.
A GPU's driver would have to pin and map them anew each time, so there they are copied instead.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from .._backend import Guards, Memory, NormReader, Operands, Row, Rule, Treatment
from .._dtypes import HostArray, shader_format
from .blocks import Block, Span
from .device import exclusive
from .features import HOST_IMPORT
from .queue import insist
from .update import VulkanUpdate

if TYPE_CHECKING:
    from .backend import VulkanBackend

# An import costs about as much as copying this, and planning anew as much again for each tensor.
_LEAST_BYTES = 2**20
_QUAD_BYTES = 16


def _is_importable(memory: Memory) -> bool:
    """Shaders store whole quads, so the array must end with one."""
    return (
        isinstance(memory, np.ndarray)
        and memory.nbytes >= _LEAST_BYTES
        and memory.flags.c_contiguous
        and memory.size % 4 == 0
        and shader_format(memory.dtype) is not None
    )


def worth_importing(backend: "VulkanBackend", operands: Operands) -> bool:
    description = backend.device.description
    if (
        description.info.kind != "software"
        or not description.has(HOST_IMPORT)
        or backend.largest_binding < 4 * description.host_pointer_alignment
        or backend.pools.heaps.imports_refused
    ):
        return False
    size = sum(m.nbytes for column in operands for m in column if _is_importable(m))
    return size >= _LEAST_BYTES * len(operands[0])


class _Imported:
    def __init__(self, array: HostArray, spans: list[Span]) -> None:
        self.dtype, self.size, self._spans = array.dtype, array.size, spans

    def from_element(self, element: int) -> Span:
        index, skipped = divmod(element * self.dtype.itemsize, self._spans[0].size)
        return self._spans[index].part(skipped, self._spans[index].size)


class ImportingUpdate:
    """An array that the driver refuses to import gets a mirror, like the small ones."""

    def __init__(
        self, backend: "VulkanBackend", rule: Rule, treatments: Sequence[Treatment], guards: Guards
    ) -> None:
        self.device = backend.device
        self._backend = backend
        self._prepare = partial(VulkanUpdate, backend, rule, treatments=treatments, guards=guards)
        self._copying: VulkanUpdate | None = None

    @exclusive
    def run(self, operands: Operands, rows: Sequence[Row]) -> NormReader | None:
        if self._backend.pools.heaps.imports_refused:
            self._copying = self._copying or self._prepare(operands)
            return self._copying.run_under_lock(operands, rows)
        queue = self._backend.queue
        queue.wait(queue.submitted)  # The wait below cannot be interrupted.
        blocks: list[Block] = []
        try:
            operands = [[self._import(m, blocks) for m in column] for column in operands]
            return self._prepare(operands).run_under_lock(operands, rows)
        finally:
            insist(partial(queue.wait, max((block.last_use for block in blocks), default=0)))
            for block in blocks:
                self._backend.pools.heaps.destroy_block(block)

    def _import(self, array: Memory, blocks: list[Block]) -> Memory:
        if not _is_importable(array) or array.ctypes.data % _QUAD_BYTES:
            return array
        alignment = self.device.description.host_pointer_alignment
        longest = (self._backend.largest_binding // alignment - 1) * alignment
        spans = []
        for start in range(0, array.nbytes, longest):
            size, address = min(longest, array.nbytes - start), array.ctypes.data + start
            offset = address % alignment
            pages = -(-(offset + size) // alignment) * alignment
            block = self._backend.pools.heaps.import_block(address - offset, pages)
            if block is None:
                return array
            blocks.append(block)
            spans.append(Span(block, offset, size))
        return _Imported(array, spans)
