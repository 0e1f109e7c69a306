"""The four things that a device is asked to do. Each declares what it reads and writes."""

import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress

from .api import Api, Handle
from .blocks import Block, Span
from .intervals import Intervals
from .pipelines import Pipeline
from .watchdog import Cost, cost_of


class Command:
    __slots__ = ("cost", "reads", "writes")
    reads: Sequence[Span]
    writes: Sequence[Span]
    cost: Cost

    def encode(self, vk: Api, commands: Handle) -> None:
        raise NotImplementedError

    def parts(self, share: float) -> Iterator["Command"]:
        """Commands that do the same work, each about this share of it, if it can be divided."""
        yield self


def _cost_of_transfer(*spans: Span) -> Cost:
    seconds, across_the_bus = 0.0, False
    for block, _, size in spans:
        seconds += size * block.seconds_per_byte
        across_the_bus |= block.across_the_bus
    return cost_of("transfer", seconds, across_the_bus)


class CopyBuffer(Command):
    __slots__ = ()

    def __init__(self, source: Span, target: Span) -> None:
        self.reads, self.writes = (source,), (target,)
        self.cost = _cost_of_transfer(source, target)

    def encode(self, vk: Api, commands: Handle) -> None:
        (source,), (target,) = self.reads, self.writes
        region = [(source.offset, target.offset, target.size)]
        vk.vkCmdCopyBuffer(commands, source.block.buffer, target.block.buffer, 1, region)


class FillBuffer(Command):
    """Repeats one float32."""

    __slots__ = ("_bits",)

    def __init__(self, target: Span, value: float) -> None:
        self.reads, self.writes = (), (target,)
        self.cost = _cost_of_transfer(target)
        self._bits = array("I", array("f", [value]).tobytes())[0]

    def encode(self, vk: Api, commands: Handle) -> None:
        ((block, offset, size),) = self.writes
        vk.vkCmdFillBuffer(commands, block.buffer, offset, size, self._bits)


class UpdateBuffer(Command):
    """Writes a few bytes, which travel in the command buffer itself."""

    __slots__ = ("_data",)
    LARGEST = 65536
    _COST = Cost("transfer", 0.0)

    def __init__(self, target: Span, data: bytes) -> None:
        self._data = data + bytes(-len(data) % 4)
        self.reads, self.writes = (), (Span(target.block, target.offset, len(self._data)),)
        self.cost = self._COST

    def encode(self, vk: Api, commands: Handle) -> None:
        ((block, offset, size),) = self.writes
        vk.vkCmdUpdateBuffer(commands, block.buffer, offset, size, self._data)


class Dispatch(Command):
    """Runs a pipeline. `bindings` has a span for each of its shader's buffers, then references.

    It may touch only a little of what it binds, so its maker has to say what it costs.
    """

    __slots__ = ("bindings", "groups", "pipeline", "push")

    def __init__(
        self,
        pipeline: Pipeline,
        bindings: Sequence[Span],
        groups: Sequence[int],
        push: bytes,
        cost: Cost,
    ) -> None:
        self.pipeline, self.bindings, self.groups, self.push = pipeline, bindings, groups, push
        self.cost = cost
        self.reads = [*compress(bindings, pipeline.is_read)]
        self.writes = [*compress(bindings, pipeline.is_written)]

    def encode(self, vk: Api, commands: Handle) -> None:
        """The command buffer has bound the descriptor set."""
        vk.vkCmdBindPipeline(commands, vk.VK_PIPELINE_BIND_POINT_COMPUTE, self.pipeline.handle)
        if push := self.push:
            stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
            vk.vkCmdPushConstants(commands, self.pipeline.layout, stage, 0, len(push), push)
        vk.vkCmdDispatch(commands, *self.groups)


class DivisibleDispatch(Dispatch):
    """Of a built-in shader, whose first push constant is the number of its first workgroup."""

    __slots__ = ()

    def parts(self, share: float) -> Iterator[Command]:
        return self.parts_of(max(1, int(share * self.groups[0])))

    def parts_of(self, most_groups: int) -> Iterator[Command]:
        (start,), groups = struct.unpack_from("=I", self.push), self.groups[0]
        for first in range(0, groups, most_groups):
            count = min(most_groups, groups - first)
            push = struct.pack("=I", start + first) + self.push[4:]
            seconds = self.cost.seconds * count / groups
            cost = Cost(self.cost.kind, seconds, min(seconds, self.cost.least_seconds))
            yield DivisibleDispatch(self.pipeline, self.bindings, (count, 1, 1), push, cost)


def barriers_before(commands: Sequence[Command]) -> set[int]:
    """The positions of the commands that must wait for the ones before them."""
    positions: set[int] = set()
    read: dict[Block, Intervals] = defaultdict(Intervals)
    written: dict[Block, Intervals] = defaultdict(Intervals)
    for position, command in enumerate(commands):
        if _overlap(written, (*command.reads, *command.writes)) or _overlap(read, command.writes):
            positions.add(position)
            read.clear()
            written.clear()
        for block, offset, size in command.reads:
            read[block].add(offset, offset + size)
        for block, offset, size in command.writes:
            written[block].add(offset, offset + size)
    return positions


def _overlap(earlier: dict[Block, Intervals], spans: Sequence[Span]) -> bool:
    for block, offset, size in spans:
        if block in earlier and earlier[block].overlaps(offset, offset + size):
            return True
    return False
