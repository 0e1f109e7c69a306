"""Binds the operands of a box, and dispatches within the device's limits."""

import struct
from collections.abc import Iterator, Sequence
from math import inf
from operator import mul
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from ..._backend import Shape
from ..._dtypes import BYTE
from ..._maths import reach
from ..blocks import ALIGNMENT, Span
from ..commands import Command, Copy, DivisibleDispatch
from ..pools import Storage, padded
from ..watchdog import cost_of
from .boxes import Axis, boxes

if TYPE_CHECKING:
    from ..backend import VulkanBackend


def float_bits(value: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.uint32))


class Box(NamedTuple):
    """Part of a nest of loops. Each operand has an offset and, if it has memory, a binding."""

    corner: Shape
    shape: Shape
    bindings: list[Span | None]
    offsets: list[int]
    storages: list[Storage]  # that the bindings lie in, the target's first

    @property
    def seconds_per_byte(self) -> float:
        return max([span.block.seconds_per_byte for span in self.bindings if span is not None])


class Launcher:
    def __init__(self, backend: "VulkanBackend") -> None:
        self.backend = backend
        self.software = backend.info.kind == "software"
        self.workgroup_size = backend.geometry.workgroup_size

    def room(self, memory: Storage | None) -> float:
        """How many of its elements in a row one binding can hold, wherever they start."""
        if memory is None or len(memory.spans) == 1:
            return inf
        return (self.backend.largest_binding - ALIGNMENT) // memory.dtype.itemsize

    def boxes(
        self,
        axes: Sequence[Axis],
        memories: Sequence[Storage | None],
        offsets: Sequence[int],
        longest: Sequence[float] = (),
    ) -> Iterator[Box]:
        """The first operand is the target. Dispatch each box before taking the next."""
        strides = list(zip(*(axis.strides for axis in axes), strict=True))
        for corner, shape in boxes(axes, [*map(self.room, memories)], longest):
            box = Box(corner, shape, [], [], [])
            copies_back, *_ = [
                self._bind(box, memory, offset + sum(map(mul, corner, own)), own)
                for memory, offset, own in zip(memories, offsets, strides, strict=True)
            ]
            yield box
            if copies_back:
                self.backend.enqueue(copies_back, box.storages, box.storages[:1])

    def _bind(self, box: Box, memory: Storage | None, first: int, strides: Shape) -> list[Command]:
        """What straddles two blocks is copied to one. Returns the copies that would undo that."""
        if memory is None or len(memory.spans) == 1:
            box.bindings.append(None if memory is None else memory.spans[0])
            box.offsets.append(first)
            box.storages.extend([memory] if memory else [])
            return []
        width = memory.dtype.itemsize
        start = first * width // ALIGNMENT * ALIGNMENT
        size = padded((first + reach(box.shape, strides)) * width - start)
        pieces = list(memory.pieces(start, size))
        box.offsets.append(first - start // width)
        box.storages.append(memory)
        if len(pieces) == 1:
            box.bindings.append(pieces[0][1])
            return []
        (window,) = self.backend.allocate([((size,), BYTE)])
        pairs = [(span, window.spans[0].part(part.start, span.size)) for part, span in pieces]
        self.backend.enqueue([Copy(*pair) for pair in pairs], [memory], [window])
        box.bindings.append(window.spans[0])
        box.storages.append(window)
        return [Copy(*reversed(pair)) for pair in pairs]

    def dispatch(
        self,
        shader: str,
        constants: tuple[int, ...],
        box: Box,
        groups: int,
        words: Sequence[int],
        seconds: float,
        kind: str | None = None,
    ) -> None:
        """The push constants are the number of the first workgroup, and then `words`.

        `kind` sets apart work that runs at another speed than the shader's usual one.
        """
        backend = self.backend
        pipeline = backend.pipelines.shipped(shader, constants)
        spans = [*box.bindings, None, None, None][: len(pipeline.shader.buffers)]
        # A binding needs a buffer, even unused.
        bindings = cast("list[Span]", [span or spans[0] for span in spans])
        across_the_bus = any(span.block.across_the_bus for span in bindings)
        cost = cost_of(kind or shader, seconds, across_the_bus, groups)
        push = struct.pack(f"={1 + len(words)}I", 0, *words)
        whole = DivisibleDispatch(pipeline, bindings, (groups, 1, 1), push, cost)
        most = backend.device.limits.workgroup_count[0]
        commands = [whole] if groups <= most else list(whole.parts_of(most))
        backend.enqueue(commands, box.storages, box.storages[:1])
