"""Operations, and their plans: Vulkan commands that still lack the addresses of their operands.

A plan names operands by slot: first the outputs, then the inputs, then its own scratch memory.
"""

import array
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

from .._base.dtypes import IOTA, NUMBER, ElementType
from .._base.tensor import Layout, Shape, dense
from .._vulkan.blocks import Span
from .._vulkan.commands import Command, CopyBuffer, DivisibleDispatch
from .._vulkan.description import Description
from .._vulkan.gpu import Gpu
from .._vulkan.watchdog import SECONDS_PER_FLOP, cost_of, seconds_per_byte

Number = int | float


class Strided(NamedTuple):
    """An operand as a nest of loops sees it: one stride for each loop."""

    slot: int
    type: ElementType
    offset: int
    strides: Shape

    @property
    def has_memory(self) -> bool:
        return self.type is not NUMBER and self.type is not IOTA


class Operand(NamedTuple):
    slot: int
    layout: Layout

    def over(self, shape: Shape) -> Strided:
        """Broadcast to loops of this shape."""
        layout = self.layout
        return Strided(self.slot, layout.type, layout.offset, layout.broadcast(shape).strides)


NUMBER_LAYOUT = dense((), NUMBER)


class Candidate(NamedTuple):
    """One way to run an operation on Vulkan. Both take (op, planner, outputs, inputs)."""

    plan: Callable[..., None]
    suits: Callable[..., bool] = lambda *arguments: True


class Op(Protocol):
    """An operation without its operands. It writes to any number of outputs.

    An operand is a tensor, a number, or None for one that is switched off. Operations that are
    equal do the same work, so most are NamedTuples, and their plans are cached.
    """

    @property
    def candidates(self) -> Sequence[Candidate]:
        """The first that suits the device and the operands is used."""

    def on_cpu(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Tensors come as NumPy arrays."""


class SingleUse:
    """The base of operations whose plans are not cached, since they hold much or seldom recur."""

    data: object  # all that decides its work

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.data == other.data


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
Step = Callable[[Sequence[Any]], Sequence[Command]]


class Plan:
    """What one operation does on one device, with operands of given layouts."""

    def __init__(self, gpu: Gpu, op: Op, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """An operand is given by its Layout, or is None."""
        self.gpu, self.description = gpu, gpu.device.description
        self.software = self.description.info.kind == "software"
        self.workgroup_size = workgroup_size(self.description)
        self.steps: list[Step] = []
        self.scratch: list[int] = []  # the bytes of each further slot
        self.in_tables: set[int] = set()  # slots whose offsets are data, not part of a command
        self.operand_count = len(outputs) + len(inputs)
        self._shared_scratch: dict[object, int] = {}
        operands = [x and Operand(slot, x) for slot, x in enumerate((*outputs, *inputs))]
        arguments = op, self, operands[: len(outputs)], operands[len(outputs) :]
        next(c for c in op.candidates if c.suits(*arguments)).plan(*arguments)

    def allocate(self, shape: Shape, type_: ElementType, purpose: object = None) -> Operand:
        """Scratch memory. Requests with the same purpose share theirs."""
        layout, index = dense(shape, type_), len(self.scratch)
        if purpose is not None:
            index = self._shared_scratch.setdefault(purpose, index)
        self.scratch += [0] * (index == len(self.scratch))
        self.scratch[index] = max(self.scratch[index], layout.size * type_.itemsize)
        return Operand(self.operand_count + index, layout)

    def regions(self, slot: int, start: int, size: int) -> list[Region]:
        """Those that hold these bytes of an operand."""
        regions, largest = [], self.gpu.largest_binding
        while size:
            span, offset = divmod(start, largest)
            regions.append(Region(slot, span, offset, min(size, largest - offset)))
            start, size = start + regions[-1].size, size - regions[-1].size
        return regions

    def copy(self, source: Region, target: Region) -> None:
        self.steps.append(lambda operands: [CopyBuffer(source.of(operands), target.of(operands))])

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
    ) -> None:
        """The push constants are the number of the first workgroup, and then `words`.

        `traffic` is the bytes moved. `kind` sets apart work that runs at another speed than the
        shader's usual one. Each of `numbers` is a slot, its word, and whether it is an integer.
        """
        pipeline = self.gpu.pipelines.shipped(shader, constants)
        # A binding needs a buffer, even if it is unused.
        given = [*regions, None, None, None][: len(pipeline.shader.buffers)]
        bound = [cast(Region, region or regions[0]) for region in given]
        slots = {region.slot for region in bound}
        rates = [(seconds_per_byte(self.description, far), far) for far in (False, True)]
        costs = [
            cost_of(kind or shader, flop * SECONDS_PER_FLOP + traffic * rate, far, groups)
            for rate, far in rates
        ]
        push = struct.pack(f"={1 + len(words)}I", 0, *words)
        most_groups = self.description.limits.workgroup_count[0]

        def step(operands: Sequence[Any]) -> Sequence[Command]:
            own = push
            for slot, word, is_integer in numbers:
                value = operands[slot]
                bits = (int(value) % 2**32 if is_integer else float_bits(value)).to_bytes(
                    4, "little"
                )
                own = own[: 4 + 4 * word] + bits + own[8 + 4 * word :]
            cost = costs[True in [operands[slot].across_the_bus for slot in slots]]
            bindings = [region.of(operands) for region in bound]
            whole = DivisibleDispatch(pipeline, bindings, (groups, 1, 1), own, cost)
            return [whole] if groups <= most_groups else [*whole.parts_of(most_groups)]

        self.steps.append(step)


def workgroup_size(description: Description) -> int:
    limits = description.limits
    if description.info.kind == "software":
        return 8  # One SIMD vector of invocations in a long loop: the set-up of each is what costs.
    return 256 if min(limits.invocations, limits.workgroup_size[0]) >= 256 else 128


def float_bits(value: float) -> int:
    return array.array("I", array.array("f", [value]).tobytes())[0]
