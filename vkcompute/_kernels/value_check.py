"""A range that integers must be in, and its check on the device: shaders/check-range.comp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._base.dtypes import HostArray
from .._base.tensor import Bounds
from .loops import Axis, slices
from .op import Operand

if TYPE_CHECKING:
    from .plan import Plan


class ValueCheck(NamedTuple):
    lowest: int
    highest: int
    error: type[Exception]
    message: str  # with {} for the wrong value
    ignored: int | None = None  # a value that is allowed too
    of_offsets: bool = False  # They must also never fall, and end at the highest.

    def fits(self, bounds: Bounds | None) -> bool:
        """Whether these bounds prove it."""
        if bounds is None or self.of_offsets:
            return False
        lowest = bounds.next_lowest if bounds.lowest == self.ignored else bounds.lowest
        return lowest >= self.lowest and bounds.highest <= self.highest

    def failure(self, value: int) -> Exception:
        return self.error(self.message.replace("{}", str(value)))

    def verify(self, values: HostArray) -> None:
        wide = values.astype(np.int64).reshape(-1)
        is_wrong = ((wide < self.lowest) | (wide > self.highest)) & (wide != self.ignored)
        if self.of_offsets:
            is_wrong[1:] |= wide[1:] < wide[:-1]
            is_wrong[-1] |= wide[-1] != self.highest
        if is_wrong.any():
            raise self.failure(wide[is_wrong][0])


class FlagIfWrong(NamedTuple):
    """From contiguous integers. The output is the device's flag, and `number` names the check."""

    check: ValueCheck
    number: int

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        check, layout, size = self.check, inputs[0].layout, plan.workgroup_size
        values, constants = inputs[0].over(layout.shape), (layout.type.itemsize, check.of_offsets)
        limits = check.lowest, min(check.highest, 2**31 - 1)
        # The highest is allowed anyway, unless nothing is.
        ignored = check.ignored if check.ignored is not None else max(limits)
        numbers = [x % 2**32 for x in (self.number, *limits, ignored)]
        axes = [Axis(layout.size, (1,))]
        for part in slices(plan, axes, [values], [values.offset], targets=(), cuttable=1):
            (count,), regions = part.shape, [*plan.whole(outputs[0]), *part.regions]
            groups, words = -(-count // size), [*part.offsets, count, *numbers]
            plan.dispatch(
                "check-range", (size, *constants), regions, groups, words, traffic=8 * count
            )
