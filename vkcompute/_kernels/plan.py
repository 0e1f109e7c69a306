"""The plan of an operation: Vulkan commands that still lack the addresses of their operands.

A plan names operands by slot: first the outputs, then the inputs, then its own scratch memory.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from math import inf
from typing import Any, NamedTuple, cast

from .._base.dtypes import UINT8, ElementType, HostArray
from .._base.tensor import Shape, dense, extent
from .._vulkan.blocks import Span
from .._vulkan.commands import Command, CopyBuffer, DivisibleDispatch, FillBuffer
from .._vulkan.description import Description
from .._vulkan.gpu import Gpu
from .._vulkan.pools import padded
from .._vulkan.watchdog import SECONDS_PER_FLOP, cost_of, seconds_per_byte
from .op import Op, Operand, Strided, alignment, float_bits
from .tuning import Tuning


class Region(NamedTuple):
    """Bytes of one span of an operand's allocation."""

    slot: int
    span: int
    offset: int
    size: int

    def of(self, operands: Sequence[Any]) -> Span:
        slot, span, offset, size = self
        whole: Span = operands[slot].spans[span]
        return whole if size == whole.size else Span(whole.block, whole.offset + offset, size)


# Takes an allocation or a number for each slot.
Emitter = Callable[[Sequence[Any]], Sequence[Command]]


class Relocatable(list[Command]):
    """Commands that find their operands through tables, and so can follow them within a block."""

    spans: list[tuple[int, int]]  # each a slot, and the index of a span of its allocation

    def move(self, numbers: HostArray, addresses: HostArray) -> None:
        """Gives these of its `spans` other addresses, in the same blocks."""
        raise NotImplementedError


class TunedGpu(Gpu):
    tuning: Tuning


class Plan:
    """What one operation does on one device, with operands of given layouts."""

    def __init__(
        self, gpu: TunedGpu, op: Op, outputs: Sequence[Any], inputs: Sequence[Any]
    ) -> None:
        """An operand is given by its Layout, or is None."""
        self.gpu, self.description = gpu, gpu.description
        self.software = self.description.info.kind == "software"
        self.workgroup_size = workgroup_size(self.description)
        self.emitters: list[Emitter] = []
        self.scratch: list[int] = []  # the bytes of each further slot
        # The slots whose offsets are data in a `Relocatable`, and those that a command binds.
        self.in_tables: set[int] = set()
        self.in_commands: set[int] = set()
        self.flop: dict[str, float] = defaultdict(float)  # by shader, with ragged tiles
        self.operand_count = len(outputs) + len(inputs)
        self._shared_scratch: dict[object, int] = {}
        operands = [x and Operand(slot, x) for slot, x in enumerate((*outputs, *inputs))]
        op.plan(self, operands[: len(outputs)], operands[len(outputs) :])

    def allocate(self, shape: Shape, type_: ElementType, purpose: object = None) -> Operand:
        """Scratch memory. Requests with the same purpose share theirs."""
        layout, index = dense(shape, type_), len(self.scratch)
        if purpose is not None:
            index = self._shared_scratch.setdefault(purpose, index)
        if index == len(self.scratch):
            self.scratch.append(0)
        self.scratch[index] = max(self.scratch[index], layout.size * type_.itemsize)
        return Operand(self.operand_count + index, layout)

    def whole(self, operand: Operand) -> list[Region]:
        """The regions of a whole tensor, with its padding."""
        return self.regions(
            operand.slot, 0, padded(operand.layout.end * operand.layout.type.itemsize)
        )

    def binding(
        self, slot: int, start: int, stop: int, purpose: object
    ) -> tuple[Region, list[tuple[Region, Region]]]:
        """One region with these bytes of an operand, whose start is aligned.

        What straddles two blocks is copied to scratch memory. The copies that undo that follow.
        """
        regions = self.regions(slot, start, size := padded(stop - start))
        if len(regions) == 1:
            return regions[0], []
        window = self.allocate((size,), UINT8, purpose).slot
        parts = [
            Region(window, 0, at, x.size)
            for at, x in zip((0, regions[0].size), regions, strict=True)
        ]
        for region, part in zip(regions, parts, strict=True):
            self.copy(region, part)
        return Region(window, 0, 0, size), [*zip(parts, regions, strict=True)]

    def capacity(self, operand: Strided, shape: Sequence[int]) -> float:
        """How many of its elements in a row one binding can hold, wherever they start."""
        largest, type_ = self.gpu.largest_binding, operand.type
        end = operand.offset + extent(shape, operand.strides)
        if not operand.has_memory or type_.bytes_for(end) <= largest:
            return inf
        return type_.elements_in(largest) - alignment(type_)

    def regions(self, slot: int, start: int, size: int) -> list[Region]:
        """Those that hold these bytes of an operand."""
        regions, largest = [], self.gpu.largest_binding
        while size:
            span, offset = divmod(start, largest)
            regions.append(Region(slot, span, offset, min(size, largest - offset)))
            start, size = start + regions[-1].size, size - regions[-1].size
        return regions

    def copy(self, source: Region, target: Region) -> None:
        self.in_commands |= {source.slot, target.slot}
        self.emitters.append(
            lambda operands: [CopyBuffer(source.of(operands), target.of(operands))]
        )

    def fill(self, target: Region, value: float) -> None:
        self.in_commands.add(target.slot)
        self.emitters.append(lambda operands: [FillBuffer(target.of(operands), value)])

    def dispatch(
        self,
        shader: str,
        constants: tuple[int, ...],
        regions: Sequence[Region | None],
        groups: int,
        words: Sequence[int],
        *,
        traffic: float,
        flop: float = 0,
        kind: str | None = None,
        numbers: Sequence[tuple[int, int, bool]] = (),
        by_address: bool = False,
    ) -> None:
        """The push constants are the number of the first workgroup, and then `words`.

        `traffic` is the bytes moved. `kind` sets apart work that runs at another speed than the
        shader's usual one. Each of `numbers` is a slot, its word, and whether it is an integer.
        With `by_address`, the device addresses of the regions follow the words.
        """
        pipeline = self.gpu.pipelines.shipped(shader, constants)
        self.flop[shader] += flop
        # A binding needs a buffer, even if it is unused.
        given = [*regions, *[None] * 16][: len(pipeline.shader.buffers)]
        bound = [cast(Region, region or regions[0]) for region in given]
        self.in_commands |= {region.slot for region in bound}
        rates = [(seconds_per_byte(self.description, far), far) for far in (False, True)]
        costs = [
            cost_of(kind or shader, flop * SECONDS_PER_FLOP + traffic * rate, far, groups)
            for rate, far in rates
        ]
        push = struct.pack(f"={1 + len(words)}I", 0, *words)
        most_groups = self.description.limits.workgroup_count[0]

        def emit(operands: Sequence[Any]) -> Sequence[Command]:
            own = push
            for slot, word, is_integer in numbers:
                value = operands[slot]
                bits = int(value) % 2**32 if is_integer else float_bits(value)
                own = own[: 4 + 4 * word] + bits.to_bytes(4, "little") + own[8 + 4 * word :]
            bindings, across_the_bus = [], False
            for region in bound:
                span = operands[region.slot].spans[region.span]
                across_the_bus |= operands[region.slot].across_the_bus
                bindings.append(span if region.size == span.size else region.of(operands))
            cost = costs[across_the_bus]
            if by_address:
                addresses = [span.block.device_address + span.offset for span in bindings]
                own += struct.pack(f"={len(addresses)}Q", *addresses)
            whole = DivisibleDispatch(pipeline, bindings, (groups, 1, 1), own, cost)
            return [whole] if groups <= most_groups else [*whole.parts_of(most_groups)]

        self.emitters.append(emit)


def workgroup_size(description: Description) -> int:
    limits = description.limits
    if description.info.kind == "software":
        return 8  # One SIMD vector of invocations in a long loop: the set-up of each is what costs.
    return 256 if min(limits.invocations, limits.workgroup_size[0]) >= 256 else 128
