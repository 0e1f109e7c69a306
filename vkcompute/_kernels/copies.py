"""Copying and filling, which move bits and so take every element type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from .._base.dtypes import INT16, INT32, UINT8, HostArray
from .elementwise import COPY, Elementwise, plan_elementwise
from .op import Operand, Strided

if TYPE_CHECKING:
    from .plan import Plan


_BITS = {1: UINT8, 2: INT16}


def _is_one_run(target: Operand, source: Operand) -> bool:
    """Whether a buffer copy can do it: both are contiguous, and in whole words, as Metal needs."""
    layouts = target.layout, source.layout
    counts = [count * x.type.itemsize for x in layouts for count in (x.offset, x.size)]
    return (
        all(x.contiguous for x in layouts)
        and counts[1] == counts[3]
        and not any(n % 4 for n in counts)
    )


def _plan_transfer(plan: Plan, target: Operand, source: Operand) -> None:
    to, given = target.layout, source.layout
    size, done = to.type.itemsize, 0
    for read in plan.regions(source.slot, given.offset * size, given.size * size):
        for written in plan.regions(target.slot, to.offset * size + done, read.size):
            plan.copy(read._replace(size=written.size), written)
            read, done = read._replace(offset=read.offset + written.size), done + written.size


def _plan_shader(plan: Plan, target: Operand, source: Operand) -> None:
    """A wide element moves as several words."""
    shape, size = target.layout.shape, target.layout.type.itemsize
    words = max(1, size // 4)
    operands = [
        Strided(slot, _BITS.get(size, INT32), offset * words, (*(s * words for s in strides), 1))
        for slot, _, offset, strides in (x.over(shape) for x in (target, source))
    ]
    plan_elementwise(Elementwise(COPY, integers=True), plan, (*shape, words), operands)


class Copy(NamedTuple):
    """From an input to an output of the same type, with broadcasting."""

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        (target,), (source,) = outputs, inputs
        if _is_one_run(target, source):
            _plan_transfer(plan, target, source)
        else:
            _plan_shader(plan, target, source)

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        outputs[0][...] = inputs[0]


class Fill(NamedTuple):
    """Of whole tensors. On Vulkan, any value but 0 needs float32."""

    value: float = 0.0

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        for operand in outputs:
            for region in plan.whole(operand):
                plan.fill(region, self.value)

    def on_cpu(self, outputs: Sequence[HostArray], inputs: object) -> None:
        for target in outputs:
            target[...] = self.value
