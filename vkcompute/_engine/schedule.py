"""A trace with its operations planned, and with the lifetimes of its temporaries."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

from .._base.dtypes import FLOAT32, INT32
from .._base.interrupts import deliver
from .._base.tensor import dense
from .._kernels.elementwise import Elementwise
from .._kernels.op import Number, Op, Operand
from .._kernels.plan import Plan
from .._vulkan.pools import split
from .trace import Trace
from .workspace import Lifetime


class Schedule:
    """Its slots are the trace's, and then one for each number and each piece of scratch memory."""

    def __init__(
        self,
        trace: Trace,
        plan_of: Callable[[Op, Sequence[Any], Sequence[Any]], Plan],
        largest_binding: int,
        results: Sequence[int] = (),
        kept: Sequence[int] = (),
        varying: Collection[int] = (),
    ) -> None:
        """The arguments that follow `largest_binding` are those of a `Recording`."""
        self.sizes, self.fed = [*trace.sizes, 0], [*trace.feeds]
        self.calls: list[tuple[Plan, list[int]]] = []
        self.numbers: dict[int, Number] = {}
        # For each number that is fed, its position in the trace, and whether it is an integer.
        self.fed_numbers: list[tuple[int, bool]] = []
        self.in_commands: set[int] = set()  # the externals whose addresses are part of a command
        needed = trace.calls_needed_for([*results, *kept])
        uses: dict[int, list[int]] = {}  # the first and the last time of each temporary

        for time, (_, op, output_count, operands) in enumerate(needed):
            deliver()  # Compiling can take a while.
            pairs = [self._operand(trace, varying, op, x) for x in operands]
            slots, given = map(list, zip(*pairs, strict=True))
            plan = plan_of(op, given[:output_count], given[output_count:])
            slots += range(len(self.sizes), len(self.sizes) + len(plan.scratch))
            self.sizes += plan.scratch
            for own, slot in enumerate(slots):
                if slot not in trace.externals:
                    uses.setdefault(slot, [time, time])[1] = time
                elif own in plan.in_commands or own not in plan.in_tables:
                    self.in_commands.add(slot)
            self.calls.append((plan, slots))
        end = len(needed)
        for outliving, last in ((results, end), (kept, end + 1)):
            for slot in outliving:
                uses.setdefault(slot, [end, end])[1] = last
        uses = {slot: times for slot, times in uses.items() if self.sizes[slot]}
        for slot in uses.keys() & self.fed:
            uses[slot][0] = -1

        self.lifetimes: list[Lifetime] = []
        self.ranges: dict[int, slice] = {}  # A large temporary has a lifetime for each span.
        for slot, (first, last) in uses.items():
            start, sizes = len(self.lifetimes), split(self.sizes[slot], largest_binding)
            self.lifetimes += [Lifetime(size, first, last) for size in sizes]
            self.ranges[slot] = slice(start, len(self.lifetimes))

    def _operand(self, trace: Trace, varying: Collection[int], op: Any, x: Any) -> tuple[int, Any]:
        """Its slot, and what a plan is to know of it."""
        if x is None or type(x) is tuple:
            return (len(trace.sizes), None) if x is None else (x[0], Operand(*x))
        slot = len(self.sizes)
        if x not in varying:
            self.sizes.append(0)
            self.numbers[slot] = trace.numbers[x]
            return slot, trace.numbers[x]
        is_integer = cast(Elementwise, op).integers
        self.sizes.append(4)
        self.fed.append(slot)
        self.fed_numbers.append((x, is_integer))
        return slot, Operand(slot, dense((), INT32 if is_integer else FLOAT32))
