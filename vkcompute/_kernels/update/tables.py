"""A step's dispatches on Vulkan, and the tables of shaders/include/table.glsl that steer them.

A tensor is cut into stretches, over which each of its operands stays within one block, and a
stretch into chunks, one for each workgroup. One dispatch takes all the stretches that have the
same variant of the shader and the same blocks.
"""

import struct
from collections.abc import Container, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from ..._base.dtypes import HostArray
from ..._base.errors import Error
from ..._base.tensor import dense
from ..._vulkan.blocks import Span
from ..._vulkan.commands import Command, DivisibleDispatch
from ..._vulkan.description import Description
from ..._vulkan.pipelines import Pipeline
from ..._vulkan.pools import Allocation, padded
from ..._vulkan.shaders import WIDE_SHADERS
from ..._vulkan.watchdog import cost_of
from ..elementwise import nibbles
from ..op import Operand, SingleUse
from ..plan import Plan, Region, Relocatable, TunedGpu, workgroup_size
from ..tuning import Candidate, Choice, Trial
from .rule import (
    AVERAGES,
    GRADIENTS,
    MASKS,
    MOST_STATES,
    SCALED_BLOCK,
    STATES,
    WEIGHTS,
    Clipping,
    Columns,
    CommonScalars,
    Rule,
    TensorFlags,
    as_matrices,
    has_factors,
    one_tensor,
)

# The words of a stretch are those of `Words`, its first workgroup, and then its offsets.
_FIRST_GROUP, _OFFSETS, _WORDS = 9, 10, 20
_MEASURING = 1  # as in shaders/include/variant.glsl
_FACTORS = STATES, STATES + 1
_WORTH_WIDE_LOADS = 2**17  # elements. For less, their trial would cost more than they save.
_UNMASKED = 2**31  # as in shaders/include/gradients.glsl


class Words(NamedTuple):
    """The first fields of a Chunk, in shaders/include/table.glsl."""

    elements: int
    row: int
    slot: int
    noise: int = 0
    start: int = 0
    partial: int = 0
    matrices: int = 0
    height: int = 0
    width: int = 0


class Variant(NamedTuple):
    """The specialization constants of shaders/include/variant.glsl, in the order of their ids."""

    workgroup_size: int
    gradient_format: int = 0
    has_mask: bool = False
    row_floats: int = 0
    weight_format: int = 0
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
    factored: bool = False
    stage: int = 0


class _Geometry(NamedTuple):
    workgroup_size: int
    chunk_elements: int  # that one workgroup takes


def _geometries(description: Description) -> dict[str, Candidate[_Geometry]]:
    size = workgroup_size(description)
    if description.info.kind == "software":
        pairs = [(size, 16384), (size, 65536), (2 * size, 16384)]
    else:
        pairs = [(size, 4096), (size, 1024), (size, 16384), (size // 2, 2048), (size // 4, 1024)]
    return {f"{chunk} by {size}": Candidate(_Geometry(size, chunk)) for size, chunk in pairs}


class _AdamStep(SingleUse):
    """The trial of wide loads. It takes hyperparameters, and g, w, m and v as four rows."""

    data = None

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        (slot, layout), rule = outputs[0], Rule("adam-update", None, None, ("signed", "positive"))
        for source, target in zip(plan.whole(inputs[1]), plan.whole(outputs[0]), strict=True):
            plan.copy(source, target)
        size = layout.shape[1]
        g, w, m, v = (Operand(slot, dense((size,), layout.type, i * size)) for i in range(4))
        tables: Any = inputs[0], None
        plan_update(plan, rule, [TensorFlags(0)], Clipping(), [0], tables, one_tensor(g, w, m, v))


def _adam_trials(op: _AdamStep) -> list[Trial]:
    """One step of Adam on enough elements for wide loads, with each of its scalars at ½."""
    g, w, m, v = values = np.random.default_rng(0).random((4, _WORTH_WIDE_LOADS), np.float32)
    m, v = (m + g) / 2, (v + g * g) / 2
    expected = np.stack([g, w - m / (2 * np.sqrt(v) + 1), m, v])
    scalars = np.array([[*CommonScalars(), *[0.5] * 6]], np.float32)
    return [Trial(op, [scalars, values], [expected])]


def _loads(description: Description) -> dict[str, Candidate[bool]]:
    """A GPU moves a vec4 at once in any case."""
    may_be_wide = description.info.kind == "software" and description.has("shaderInt64")
    wide = {"64 bits": Candidate(True, _adam_trials)} if may_be_wide else {}
    return wide | {"32 bits": Candidate(False)}


UPDATE = Choice("optimizer step", _geometries)
LOADS = Choice("optimizer's loads", _loads, _AdamStep())


def cut_at_blocks(gpu: TunedGpu, operands: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """The start and length of each stretch. Scales and factors never need a cut of their own."""
    start, size = 0, operands[GRADIENTS].layout.size
    layouts = [x.layout for x in operands if x is not None and x.layout.size == size]
    spans = [(x.offset, gpu.largest_binding // x.type.itemsize) for x in layouts]
    while start < size:
        length = min(size - start, *[most - (offset + start) % most for offset, most in spans])
        yield start, length
        start += length


def partial_counts(gpu: TunedGpu, columns: Columns) -> list[int]:
    """How many partial sums each tensor gets: one for each chunk of these columns."""
    chunk = gpu.tuning.choose(UPDATE).chunk_elements
    return [
        sum(-(-length // chunk) for _, length in cut_at_blocks(gpu, operands))
        for operands in zip(*columns, strict=True)
    ]


class Stretches:
    """The step of a plan that dispatches one shader over stretches, wherever their operands lie."""

    def __init__(
        self,
        plan: Plan,
        shader: str,
        source: str | None,
        bound: Sequence[Operand],
        chunk: int,
        gradients: Sequence[Operand] = (),
    ) -> None:
        """The shader binds its table, `bound[:2]`, the operands' blocks, and then `bound[2:]`."""
        self.gpu, self.chunk_elements = plan.gpu, chunk
        is_large = sum(x.layout.size for x in gradients) >= _WORTH_WIDE_LOADS
        if shader in WIDE_SHADERS and not source and is_large and plan.gpu.tuning.choose(LOADS):
            shader += "-wide"
        self._plan, self._shader = plan, (shader, source)
        self.regions = [self._region(x) for x in bound]
        # Each with its kind of work, and the number of operands that it uses.
        self.pipelines: list[tuple[Pipeline, str, int]] = []
        self._variants: dict[Variant, int] = {}
        self._rows: list[list[int]] = []
        self._groups: list[int] = []
        self.spans: dict[tuple[int, int], int] = {}  # numbered as they come

    def _region(self, operand: Operand) -> Region:
        size = padded(max(1, operand.layout.end) * operand.layout.type.itemsize)
        if size > self.gpu.largest_binding:
            raise Error(
                f"a step needs a table of {operand.layout.shape[0]:,} rows, and that does not fit "
                f"in one buffer of {self.gpu.device.description.info.name}"
            )
        return Region(operand.slot, 0, 0, size)

    def add(
        self,
        variant: Variant,
        words: Words,
        operands: Sequence[Operand | None] = (),
        any_mask: Operand | None = None,
        whole: Container[int] = (),
        groups: int | None = None,
    ) -> None:
        """The operands are in the order of the columns, and are cut but for those that are `whole`.

        It takes a workgroup for each chunk, unless `groups` says otherwise.
        """
        self._groups.append(-(-words.elements // self.chunk_elements) if groups is None else groups)
        if variant not in self._variants:
            self._variants[variant] = len(self.pipelines)
            name, source = self._shader
            pipeline = self.gpu.pipelines.shipped(name, variant, source)
            # Packed state takes another time than float32 does.
            kind = f"{name} {variant.state_formats:x}"
            if variant.stage:
                kind += f" {variant.stage}"
            self.pipelines.append((pipeline, kind, sum(x is not None for x in operands)))
        row = [self._variants[variant], *words]
        for column, operand in enumerate(operands):
            # What is switched off gets the gradient's block, or the block of the others' masks.
            unmasked = column == MASKS and operand is None and any_mask is not None
            slot, layout = cast(Operand, any_mask if unmasked else operand or operands[GRADIENTS])
            is_scale = column >= STATES + MOST_STATES and operand is not None
            start = 0 if unmasked or column in whole else words.start
            element = layout.offset + (start // SCALED_BLOCK if is_scale else start)
            span, offset = divmod(element * layout.type.itemsize, self.gpu.largest_binding)
            unit = layout.type.itemsize * (1 if is_scale else 4)
            number = self.spans.setdefault((slot, span), len(self.spans))
            row += [number, offset, unit.bit_length() - 1, _UNMASKED if unmasked else 0]
        self._rows.append(row)

    def finish(self) -> None:
        if self._rows:
            rows = np.array(self._rows, np.int64)
            self.variants, self.words = rows[:, 0], rows[:, 1 : 1 + _FIRST_GROUP]
            self.span_numbers, self.starts, self.shifts, self.flags = (
                rows[:, 1 + _FIRST_GROUP + i :: 4].copy() for i in range(4)
            )
            self.chunks = np.array(self._groups, np.int64)
            self._plan.in_tables |= {slot for slot, _ in self.spans}
            self._plan.in_commands |= {region.slot for region in self.regions}
            self._plan.emitters.append(partial(Tables, self))
        del self._plan, self._rows, self._groups


class Tables(Relocatable):
    """Dispatches and their tables. They serve as long as each operand stays in its block."""

    def __init__(self, stretches: Stretches, operands: Sequence[Any]) -> None:
        self._stretches, gpu = stretches, stretches.gpu
        self.spans = [*stretches.spans]
        addresses = [operands[slot].addresses[8 * i : 8 * i + 8] for slot, i in self.spans]
        self._addresses = np.frombuffer(bytearray().join(addresses), "<i8")
        self._runs = [*self._split(self._addresses[stretches.span_numbers] >> 32)]
        self._tables, owners = [], []
        for run in self._runs:
            table, chunks = np.zeros((len(run), _WORDS), np.uint32), stretches.chunks[run]
            table[:, :_FIRST_GROUP] = stretches.words[run]
            table[:, _FIRST_GROUP] = chunks.cumsum() - chunks
            self._tables.append(table)
            owners.append(np.arange(len(run), dtype=np.uint32).repeat(chunks))
        self._set_offsets()
        data = [a.tobytes() + b.tobytes() for a, b in zip(self._tables, owners, strict=True)]
        self._memories = gpu.pools.allocate(gpu.pools.arrays, [*map(len, data)])
        for run, memory, own, contents in zip(
            self._runs, self._memories, owners, data, strict=True
        ):
            gpu.transfers.put(memory, contents)
            self += self._dispatches(run, memory, len(own), operands)

    def move(self, numbers: HostArray, addresses: HostArray) -> None:
        self._addresses[numbers] = addresses
        self._set_offsets()
        for table, memory in zip(self._tables, self._memories, strict=True):
            self._stretches.gpu.transfers.put(memory, table.tobytes())

    def _set_offsets(self) -> None:
        stretches = self._stretches
        offsets = (self._addresses & 0xFFFFFFFF)[stretches.span_numbers] + stretches.starts
        offsets = offsets >> stretches.shifts | stretches.flags
        for run, table in zip(self._runs, self._tables, strict=True):
            table[:, _OFFSETS : _OFFSETS + offsets.shape[1]] = offsets[run]

    def _split(self, blocks: HostArray) -> Iterator[HostArray]:
        """The stretches of each dispatch. Its table has to fit in one binding."""
        stretches = self._stretches
        keys = np.column_stack([stretches.variants, blocks])
        order = np.lexsort(keys.T)
        sizes = (4 * (_WORDS + stretches.chunks[order])).cumsum()
        keys = np.column_stack([keys[order], sizes // (stretches.gpu.largest_binding // 2)])
        cuts = 1 + np.flatnonzero((keys[1:] != keys[:-1]).any(1))
        return (order[start:stop] for start, stop in pairwise([0, *cuts.tolist(), len(order)]))

    def _dispatches(
        self, run: HostArray, table: Allocation, groups: int, operands: Sequence[Any]
    ) -> Iterator[Command]:
        stretches, first = self._stretches, int(run[0])
        pipeline, kind, in_use = stretches.pipelines[stretches.variants[first]]
        places = [self.spans[number] for number in stretches.span_numbers[first].tolist()]
        blocks = [operands[slot].spans[span].block for slot, span in places]
        bound = [region.of(operands) for region in stretches.regions]
        spans = [table.spans[0], *bound[:2], *[Span(x, 0, x.size) for x in blocks], *bound[2:]]
        # At most, four bytes of each operand are read and written for every element.
        slowest = max([span.block.seconds_per_byte for span in spans])
        seconds = 8 * in_use * slowest * float(stretches.words[run, 0].sum())
        cost = cost_of(kind, seconds, any(span.block.across_the_bus for span in spans), groups)
        push = struct.pack("=3I", 0, len(run) * _WORDS, stretches.chunk_elements)
        whole = DivisibleDispatch(pipeline, spans, (groups, 1, 1), push, cost)
        return whole.parts_of(stretches.gpu.device.limits.workgroup_count[0])


def any_mask_of(columns: Columns) -> Operand | None:
    """If one tensor has a mask, the others use its variant too, so as to share its dispatch."""
    return next((mask for mask in columns[MASKS] if mask is not None and mask.layout.size), None)


def plan_sum_squares(
    plan: Plan, flags: Sequence[TensorFlags], table: Operand, partials: Operand, columns: Columns
) -> None:
    size, chunk = plan.gpu.tuning.choose(UPDATE)
    mask, slot = any_mask_of(columns), partials.layout.offset // 4
    stretches = Stretches(plan, "norm-partial", None, [table, partials], chunk, columns[GRADIENTS])
    for own, *operands in zip(flags, *columns, strict=True):
        code = operands[GRADIENTS].layout.type.code
        variant = Variant(size, code, mask is not None, table.layout.shape[1])
        for start, length in cut_at_blocks(plan.gpu, operands):
            stretches.add(variant, Words(length, own.row, slot, start=start), operands, mask)
            slot += -(-length // chunk)
    stretches.finish()


def plan_finish_norms(
    plan: Plan, counts: Sequence[int], clipping: Clipping | None, partials: Operand, norms: Operand
) -> None:
    """Here a stretch is a run of partial sums, for one workgroup.

    Without `clipping` they are the measures of a whole-tensor rule, and there is no total.
    """
    stretches = Stretches(plan, "norm-finish", None, [partials, norms], 1)
    size = plan.workgroup_size
    runs = [*zip(counts, accumulate(counts, initial=0), strict=False)]
    variant = Variant(size, stage=_MEASURING)
    if clipping is not None:
        variant, runs = Variant(size, bare_norms=clipping.bare_norms), [(sum(counts), 0), *runs]
    for slot, (count, first) in enumerate(runs[: norms.layout.shape[0]]):
        stretches.add(variant, Words(count, first, slot), groups=1)
    stretches.finish()


def plan_update(
    plan: Plan,
    rule: Rule,
    flags: Sequence[TensorFlags],
    clipping: Clipping,
    tensors: Sequence[int],
    tables: Sequence[Operand],
    columns: Columns,
    measures: bool = False,
) -> None:
    """`tables` are the hyperparameters, the norms, and a whole-tensor rule's measures."""
    # A binding needs a buffer, even unused.
    bound = [x or tables[0] for x in tables[: 3 if rule.step_size else 2]]
    mask, end, partial_sum = any_mask_of(columns), STATES + len(rule.states), 0
    size, chunk = plan.gpu.tuning.choose(UPDATE)
    stretches = Stretches(plan, rule.shader, rule.source, bound, chunk, columns[GRADIENTS])
    for own, tensor, *given in zip(flags, tensors, *columns, strict=True):
        states, scales = (
            (*part, None, None, None)[:MOST_STATES] for part in (given[STATES:end], given[end:])
        )
        operands, weights = [*given[:STATES], *states], given[WEIGHTS].layout
        factored = has_factors(rule, given)
        variant = Variant(
            workgroup_size=size,
            gradient_format=given[GRADIENTS].layout.type.code,
            has_mask=mask is not None,
            row_floats=tables[0].layout.shape[1],
            weight_format=weights.type.code,
            clear_gradient=own.clear_gradient and not measures,
            clip_norm=clipping.clip_norm,
            clip_tensor_norm=clipping.clip_tensor_norm,
            clip_value=clipping.clip_value,
            skip_nonfinite=clipping.skip_nonfinite,
            bare_norms=clipping.bare_norms,
            has_average=given[AVERAGES] is not None,
            has_state0=states[0] is not None,
            has_state1=states[1] is not None,
            has_state2=states[2] is not None,
            state_formats=nibbles(0 if x is None else x.layout.type.code for x in states),
            stochastic=own.stochastic and weights.type.itemsize == 2,
            factored=factored,
            stage=_MEASURING if measures else 0,
        )
        matrices, whole = (as_matrices(weights.shape), _FACTORS) if factored else ((), ())
        for start, length in cut_at_blocks(plan.gpu, operands):
            noise = own.noise + start // SCALED_BLOCK
            words = Words(length, own.row, 1 + tensor, noise, start, partial_sum, *matrices)
            stretches.add(variant, words, [*operands, *scales], mask, whole)
            partial_sum += -(-length // chunk)
    stretches.finish()
