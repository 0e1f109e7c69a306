"""The dispatches of an update: two passes for the norms, if it needs them, and the update's own."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._backend import (
    MASKS,
    MOST_STATES,
    SCALED_BLOCK,
    STATES,
    Guards,
    Memory,
    Operands,
    Rule,
    Shape,
    Shared,
    Treatment,
)
from .._dtypes import HostArray, shader_format, state_format
from .._errors import Error
from .blocks import Block, Span
from .chunks import Piece, chunk_table, cut, pieces, scale_places
from .commands import Dispatch, DivisibleDispatch
from .mirrors import Mirror, Wave
from .pools import Storage
from .watchdog import cost_of

if TYPE_CHECKING:
    from .backend import VulkanBackend

NORM_WORDS = 4  # in a partial sum, and in a finished norm
_UNMASKED = 2**31  # as in shaders/include/gradients.glsl
_WORD = np.dtype(np.uint32)
_FROM_THE_FIRST_CHUNK = bytes(4)  # the push constant of shaders/include/table.glsl


class _Variant(NamedTuple):
    """The specialization constants of shaders/include/variant.glsl, in the order of their ids."""

    workgroup_size: int
    gradient_format: int | None = 0
    has_mask: bool = False
    row_floats: int = 0
    weight_format: int | None = 0
    clear_gradient: bool = False
    clip_norm: bool = False
    clip_tensor_norm: bool = False
    clip_value: bool = False
    skip_nonfinite: bool = False
    bare_norms: bool = False
    has_average: bool = False
    has_state0: bool = False
    has_state1: bool = False
    has_state2: bool = False
    state_formats: int = 0
    stochastic: bool = False


# Chunks, before they are cut to length, by what one dispatch needs them to have in common.
_Batches = dict[tuple[_Variant, tuple[Block | None, ...]], list[tuple[int, ...]]]


class Passes:
    """Plans the dispatches, and owns the tables and scratch memory that they use."""

    def __init__(
        self,
        backend: "VulkanBackend",
        rule: Rule | None,
        operands: Operands,
        treatments: Sequence[Treatment],
        guards: Guards,
    ) -> None:
        self._backend = backend
        self._geometry = backend.geometry
        self._rule = rule
        self._treatments = treatments
        self._guards = guards
        masks = (mask for mask in operands[MASKS] if mask is not None and mask.spans)
        self._mask_block: Block | None = next((mask.spans[0].block for mask in masks), None)
        self._owned: list[Storage] = []
        self._row_floats = len(Shared._fields) + (len(rule.scalars._fields) if rule else 0)
        rows = 1 + max(treatment.row for treatment in treatments)
        self.rows = self._allocate((rows, self._row_floats), "sets of settings")
        self.norms = self.rows  # The binding needs a buffer, even when nothing reads it.
        self._first_norm = 1

    def follow(self, leader: "Passes", first: int) -> None:
        self.norms, self._first_norm = leader.norms, 1 + first

    def measure(self, waves: Sequence[Wave]) -> tuple[list[list[Dispatch]], list[Dispatch]]:
        """The dispatches that sum each wave's squares, and those that finish the norms.

        Slot 0 of the norms is for all the gradients, and slot 1 + i for tensor i.
        """
        size, chunk_elements, _ = self._geometry
        has_mask, counts, slot = self._mask_block is not None, [0] * len(self._treatments), 0
        by_wave: list[_Batches] = [defaultdict(list) for _ in waves]
        for wave, batches in zip(waves, by_wave, strict=True):
            for tensor, start, stop, (gradient, mask, *_) in wave.stretches:
                variant = _Variant(size, shader_format(gradient.dtype), has_mask, self._row_floats)
                row = self._treatments[tensor].row
                for blocks, elements, quads in self._pieces((gradient, mask), start, stop):
                    batches[variant, blocks].append((elements, row, slot, *quads))
                    slot += -(-elements // chunk_elements)
                    counts[tensor] += -(-elements // chunk_elements)
        runs = [(slot, 0, 0, 0)]
        if self._guards.clip_tensor_norm:
            firsts = zip(counts, accumulate(counts, initial=0), strict=False)
            runs += [(count, 0, 1 + i, first) for i, (count, first) in enumerate(firsts)]

        partials = self._allocate((max(slot, 1), NORM_WORDS), "chunks")
        self.norms = self._allocate((len(runs), NORM_WORDS), "tensors")
        spans = [self.rows, partials]
        sums = [
            list(self._over_batches("norm-partial", b, spans, next_slots=True)) for b in by_wave
        ]
        variant = _Variant(size, bare_norms=self._guards.bare_norms)
        finish = variant, chunk_table(runs), [partials, self.norms], 0.0
        return sums, list(self._over_table("norm-finish", *finish))

    def update(self, wave: Wave) -> list[Dispatch]:
        if self._rule is None:
            return []
        batches: _Batches = defaultdict(list)
        end = STATES + len(self._rule.states)
        for tensor, start, stop, given in wave.stretches:
            treatment, scales = self._treatments[tensor], given[end:]
            memories = given[:end] + [None] * (STATES + MOST_STATES - end)
            variant = self._variant(treatment, *memories)
            for blocks, elements, quads in self._pieces(memories, start, stop):
                scale_blocks, offsets = scale_places(scales, start)
                noise = treatment.noise + start // SCALED_BLOCK
                batches[variant, blocks + scale_blocks].append(
                    (elements, treatment.row, self._first_norm + tensor, *quads, noise, *offsets)
                )
                start += elements
        return list(self._over_batches(self._rule, batches, [self.rows, self.norms]))

    def _pieces(self, memories: Sequence[Memory], start: int, stop: int) -> Iterator[Piece]:
        for piece in pieces(memories, start, stop):
            if memories[MASKS] is None and self._mask_block is not None:
                (gradients, _, *blocks), elements, (offset, _, *quads) = piece
                yield Piece(
                    (gradients, self._mask_block, *blocks), elements, (offset, _UNMASKED, *quads)
                )
            else:
                yield piece

    def _variant(
        self,
        treatment: Treatment,
        gradient: Memory,
        mask: Memory,
        weights: Memory,
        average: Memory,
        *states: Memory,
    ) -> _Variant:
        # The host clears its own arrays, rather than fetch their mirrors' zeros.
        clear = treatment.clear_gradient and not isinstance(gradient, Mirror)
        flags: Any = (clear, *self._guards, *(m is not None for m in (average, *states)))
        return _Variant(
            self._geometry.workgroup_size,
            shader_format(gradient.dtype),
            self._mask_block is not None,
            self._row_floats,
            shader_format(weights.dtype),
            *flags,
        )._replace(
            state_formats=sum(
                state_format(m.dtype) << 4 * k for k, m in enumerate(states) if m is not None
            ),
            stochastic=treatment.stochastic and weights.dtype.itemsize == 2,
        )

    def _over_batches(
        self, shader: str | Rule, batches: _Batches, spans: list[Span], next_slots: bool = False
    ) -> Iterator[Dispatch]:
        for (variant, blocks), entries in batches.items():
            # The binding of an operand that is switched off gets the gradients' block.
            bound = [block or blocks[0] for block in blocks]
            whole_blocks = [Span(block, 0, block.size) for block in bound if block is not None]
            table = cut(chunk_table(entries), self._geometry.chunk_elements, next_slots)
            # At most, four bytes of each operand are read and written for every element.
            seconds = sum(8 * block.seconds_per_byte for block in blocks if block is not None)
            yield from self._over_table(shader, variant, table, spans + whole_blocks, seconds)

    def _over_table(
        self,
        shader: str | Rule,
        variant: _Variant,
        table: HostArray,
        spans: list[Span],
        element_seconds: float,
    ) -> Iterator[Dispatch]:
        pipelines = self._backend.pipelines
        pipeline = (
            pipelines.shipped(shader, variant)
            if isinstance(shader, str)
            else pipelines.for_rule(shader, variant)
        )
        most = self._geometry.chunks_per_dispatch
        across_the_bus = any(span.block.across_the_bus for span in spans)
        for first in range(0, len(table), most):
            part = table[first : first + most]
            chunks = self._allocate(part.shape, "chunks")
            self._backend.transfers.write(self._owned[-1], part)
            seconds = element_seconds * float(part[:, 0].sum())
            # Packed state takes another time than float32 does.
            kind = f"{pipeline.shader.name} {variant.state_formats:x}"
            cost = cost_of(kind, seconds, across_the_bus, len(part))
            yield DivisibleDispatch(
                pipeline, [chunks, *spans], (len(part), 1, 1), _FROM_THE_FIRST_CHUNK, cost
            )

    def _allocate(self, shape: Shape, what: str) -> Span:
        backend = self._backend
        if prod(shape) * _WORD.itemsize > backend.largest_binding:
            raise Error(f"{shape[0]:,} {what} do not fit in one buffer of {backend.info.name}")
        self._owned += backend.pools.allocate(backend.pools.arrays, [(shape, _WORD)])
        return self._owned[-1].spans[0]
