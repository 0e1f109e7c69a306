"""A rule over many tensors as one recording. Only its scalars change from step to step."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._backend import Memory, Operands, Row, Rule, Treatment
from .._dtypes import FLOAT32, shader_format
from .blocks import Block, Span
from .chunks import chunk_table, pieces
from .commands import Dispatch, Put
from .device import exclusive
from .mirrors import Mirror, mirror_dtype
from .pools import Storage
from .recordings import Replay
from .transfers import joined

if TYPE_CHECKING:
    from .backend import VulkanBackend

_GRADIENTS = 1  # their place among the operands


class _Variant(NamedTuple):
    """The specialization constants of shaders/include/variant.glsl, in the order of their ids."""

    workgroup_size: int
    weight_format: int | None
    gradient_format: int | None
    clear_gradient: bool
    has_state0: bool = False
    has_state1: bool = False
    has_state2: bool = False


def _columns(operands: Operands) -> list[Sequence[Memory]]:
    return [operands.weights, operands.gradients, *operands.states]


class VulkanUpdate:
    def __init__(
        self,
        backend: "VulkanBackend",
        rule: Rule,
        operands: Operands,
        treatments: Sequence[Treatment],
        row_floats: int,
    ) -> None:
        self.device = backend.device
        self._backend = backend
        self._last_submission = 0
        columns = [list(column) for column in _columns(operands)]
        self._mirror_host_arrays(columns, treatments)
        rows = 1 + max(treatment.row for treatment in treatments)
        self._rows = backend.allocate_binding((rows, row_floats), FLOAT32, "sets of settings")
        self._tables: list[Storage] = []
        self._replay = Replay(backend.queue.recorder, self._dispatches(rule, columns, treatments))

    def _mirror_host_arrays(
        self, columns: list[list[Memory]], treatments: Sequence[Treatment]
    ) -> None:
        """Put a mirror in the place of each host array."""
        places = [
            (column, tensor)
            for tensor in range(len(treatments))
            for column in range(len(columns))
            if isinstance(columns[column][tensor], np.ndarray)
        ]
        arrays = [columns[column][tensor] for column, tensor in places]
        pools = self._backend.pools
        storages = pools.allocate(pools.mirrors, [(a.shape, mirror_dtype(a.dtype)) for a in arrays])
        self._mirrors = []
        for (column, tensor), storage in zip(places, storages, strict=True):
            columns[column][tensor] = storage
            self._mirrors.append((column, tensor, Mirror(storage)))
        self._mirror_spans = joined(span for storage in storages for span in storage.spans)
        self._results = [entry for entry in self._mirrors if entry[0] != _GRADIENTS]
        self._host_gradients = {tensor for column, tensor in places if column == _GRADIENTS}
        self._cleared_on_host = [t for t in self._host_gradients if treatments[t].clear_gradient]
        self._bytes_up = sum(storage.nbytes for storage in storages)
        self._bytes_down = sum(mirror.storage.nbytes for _, _, mirror in self._results)

    def _dispatches(
        self, rule: Rule, columns: list[list[Memory]], treatments: Sequence[Treatment]
    ) -> list[Dispatch]:
        """One for each variant and combination of blocks, unless that has too many chunks."""
        backend, geometry = self._backend, self._backend.geometry
        batches: dict[tuple[_Variant, tuple[Block | None, ...]], list[tuple[int, ...]]]
        batches = defaultdict(list)
        for tensor, operands in enumerate(zip(*columns, strict=True)):
            weights, gradient, *states = operands
            treatment = treatments[tensor]
            variant = _Variant(
                geometry.workgroup_size,
                shader_format(weights.dtype),
                shader_format(gradient.dtype),
                treatment.clear_gradient and tensor not in self._host_gradients,
                *[state is not None for state in states],
            )
            for blocks, elements, quads in pieces(operands):
                batches[variant, blocks].append((elements, treatment.row, *quads))

        dispatches = []
        for (variant, blocks), entries in batches.items():
            pipeline = backend.pipelines.shipped(rule.shader, variant)
            # Every binding needs a buffer, even that of a state which is switched off.
            bound = [block or blocks[0] for block in blocks]
            whole_blocks = [Span(block, 0, block.size) for block in bound if block is not None]
            table = chunk_table(entries, geometry.chunk_elements)
            for first in range(0, len(table), geometry.chunks_per_dispatch):
                part = table[first : first + geometry.chunks_per_dispatch]
                storage = backend.allocate_binding(part.shape, part.dtype, "chunks")
                backend.transfers.write(storage, part)
                self._tables.append(storage)
                bindings = [storage.spans[0], self._rows.spans[0], *whole_blocks]
                dispatches.append(Dispatch(pipeline, bindings, (len(part), 1, 1)))
        return dispatches

    @exclusive
    def run(self, operands: Operands, rows: Sequence[Row]) -> None:
        queue = self._backend.queue
        if self._mirrors:
            self._load_mirrors(_columns(operands))
        scalars = array("f", [value for row in rows for part in row for value in part]).tobytes()
        queue.add(
            [
                Put(span, scalars[start : start + span.size])
                for start, span in self._rows.spans[0].parts(Put.LARGEST)
            ]
        )
        queue.submit(self._replay, hold=self._mirrors)
        self._last_submission = queue.submitted
        for tensor in self._cleared_on_host:
            operands.gradients[tensor][...] = 0
        if self._results:
            self._store_mirrors(_columns(operands))

    def _load_mirrors(self, columns: list[Sequence[Memory]]) -> None:
        self._backend.queue.wait(self._last_submission)
        with np.errstate(all="ignore"):
            for column, tensor, mirror in self._mirrors:
                mirror.load(columns[column][tensor])
        for block, offset, size in self._mirror_spans:
            block.flush(offset, size)
        self._backend.transfers.bytes_uploaded += self._bytes_up

    def _store_mirrors(self, columns: list[Sequence[Memory]]) -> None:
        self._backend.queue.wait(self._last_submission)
        for block, offset, size in self._mirror_spans:
            block.invalidate(offset, size)
        for column, tensor, mirror in self._results:
            mirror.store(columns[column][tensor])
        self._backend.transfers.bytes_downloaded += self._bytes_down
