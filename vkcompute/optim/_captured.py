"""A step inside a captured function. The host's part of it runs around each replay."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .._backend import Operands
from .._errors import Error
from .._operators import Operators
from .._tape import Tape
from ._plan import Plan
from ._rows import next_rows, switches_of
from ._settings import Settings
from ._timeline import Advances

if TYPE_CHECKING:
    from ._optimizer import Optimizer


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
        self._update = plan.record(tape, operands)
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
