"""Plans operations for one described device, and keeps the latest plans."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

from .._base.tensor import Layout
from .._kernels.op import NUMBER_LAYOUT, Op, SingleUse
from .._kernels.plan import Plan, TunedGpu
from .._kernels.rows import WIDEST_ROW
from .._kernels.tuning import Tuning

_MOST_PLANS = 4096
_MOST_OPERANDS = 32  # of a cached plan. An operation on a list of tensors would fill the cache.


class Planner:
    """The part of a backend that needs only a description, `largest_binding` and `pipelines`."""

    widest_row: float

    def _start_planning(self, tuning: Tuning, largest_binding: int) -> None:
        self.tuning = tuning
        # Two rows of partial sums have to fit in a binding, wherever they start.
        self.widest_row = min(WIDEST_ROW, largest_binding // 8)
        self._cached_plan: Any = lru_cache(_MOST_PLANS, typed=True)(self._new_plan)

    def plan(
        self, op: Op, outputs: Sequence[Any], inputs: Sequence[Any], is_trial: bool = False
    ) -> Plan:
        """Call under the lock. An operand that has memory is anything with a `layout`."""
        layouts = []
        for x in (*outputs, *inputs):
            layouts.append(x if x is None else getattr(x, "layout", NUMBER_LAYOUT))
        if is_trial or isinstance(op, SingleUse) or len(layouts) > _MOST_OPERANDS:
            return self._new_plan(op, len(outputs), *layouts)
        return self._cached_plan(op, len(outputs), *layouts)  # type: ignore[no-any-return]

    def _new_plan(self, op: Op, output_count: int, *layouts: Layout | None) -> Plan:
        return Plan(cast(TunedGpu, self), op, layouts[:output_count], layouts[output_count:])
