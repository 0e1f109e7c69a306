"""A step inside a captured function. The host's part of it runs around each replay."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np

from .._backend import Operands
from .._errors import Error
from .._operators import Operators
from .._tape import Tape, trace_checks
from ..learning._updates import record
from ._plan import Plan
from ._rows import next_rows, switches_of
from ._settings import Settings
from ._timeline import Advances

if TYPE_CHECKING:
    from ._optimizer import Optimizer

# All that exist, since a capture cannot know beforehand whose settings it must see to.
optimizers: WeakSet[Optimizer] = WeakSet()


def _values(optimizer: Optimizer) -> list[Any]:
    return [*chain.from_iterable(group.values() for group in optimizer.param_groups)]


def _watch_for_edits(tape: Tape) -> Callable[[], None]:
    before = {optimizer: _values(optimizer) for optimizer in optimizers}

    def refuse_edits() -> None:
        for optimizer in before.keys() & tape.stepped:
            pairs = zip(_values(optimizer), before[optimizer], strict=False)
            if not all(a is b or (isinstance(a, float) and a == b) for a, b in pairs):
                raise Error(
                    "an edit of param_groups cannot be replayed; make it outside the captured "
                    "function, or give the optimizer a schedule"
                )

    return refuse_edits


trace_checks.append(_watch_for_edits)


def prepare_capture(tape: Tape, optimizer: Optimizer) -> None:
    if optimizer in tape.stepped:
        raise Error("a captured function can take only one step of each optimizer")
    tape.stepped.add(optimizer)
    for entry in optimizer._parameters.entries:
        if not isinstance(entry.parameter, Operators | np.ndarray):  # Ours watch themselves.
            tape.watch(entry.parameter, "data", "grad")


class CapturedStep:
    def __init__(
        self,
        tape: Tape,
        optimizer: Optimizer,
        plan: Plan,
        operands: Operands,
        groups: list[Settings],
    ) -> None:
        self._optimizer, self._plan, self._groups = optimizer, plan, groups
        self._version = optimizer._parameters.version
        self._update = record(tape, optimizer._rule, plan.update, operands)
        self._advances: Advances = ()
        tape.guards.append(self._still_fits)
        tape.obituaries.append(self._is_dead)
        tape.before.append(self._feed)
        tape.after.append(self._count)

    def _still_fits(self) -> bool:
        optimizer = self._optimizer
        optimizer._refresh()
        self._groups = optimizer._current_settings()
        return (
            not self._is_dead()
            and [switches_of(optimizer, group) for group in self._groups] == self._plan.switches
        )

    def _is_dead(self) -> bool:
        return (
            self._optimizer._parameters.version != self._version or not self._plan.has_its_clocks()
        )

    def _feed(self) -> None:
        self._optimizer._refuse_while_averaged("step()")
        rows, self._advances = next_rows(self._optimizer, self._plan, self._groups)
        self._update.feed(rows)

    def _count(self) -> None:
        may_skip = self._plan.guards.skip_nonfinite
        self._optimizer._timeline.record(self._advances, self._update.norm_reader(), may_skip)
