"""A step inside a captured function. The host's part of it runs around each replay."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, cast

import numpy as np

from .._array.array import Operators
from .._array.modes import CaptureContext, mode, trace_hooks
from .._base.errors import Error
from .._base.finalizers import Registry
from .._kernels.update.rule import Columns, Hyperparameters
from ._core import OptimizerCore
from ._parts import StepInParts
from ._prepared import PreparedStep, config_of

# All that exist, since a capture cannot know beforehand whose settings it must see to.
optimizers = Registry[OptimizerCore]()


def _values(optimizer: OptimizerCore) -> list[Any]:
    return [*chain(*[[*group.values()] for group in optimizer.param_groups])]


def _watch_for_edits(capture: CaptureContext) -> Callable[[], None]:
    before = {optimizer: _values(optimizer) for optimizer in optimizers.members()}

    def refuse_edits() -> None:
        for optimizer in before.keys() & capture.stepped:
            pairs = zip(_values(optimizer), before[optimizer], strict=False)
            if not all(a is b or (isinstance(a, float) and a == b) for a, b in pairs):
                raise Error(
                    "an edit of param_groups cannot be replayed; make it outside the captured "
                    "function, or give the optimizer a schedule"
                )

    return refuse_edits


trace_hooks.append(_watch_for_edits)


def begin_step(optimizer: OptimizerCore, may_clear: bool = True) -> StepInParts:
    """Eager or captured, as the thread is."""
    if (capture := mode.capture) is None:
        return StepInParts(optimizer, may_clear)
    if optimizer in capture.stepped:
        raise Error("a captured function can take only one step of each optimizer")
    capture.stepped.add(optimizer)
    for entry in optimizer._parameters.entries:
        if not isinstance(entry.parameter, Operators | np.ndarray):  # Ours report themselves.
            capture.guards.follow(entry.parameter, entry.label, ["data", "grad"])
    return CapturedStep(optimizer, may_clear)


class CapturedStep(StepInParts):
    """Its parts join the trace. Each replay derives their hyperparameters, and counts the step."""

    def __init__(self, optimizer: OptimizerCore, may_clear: bool) -> None:
        super().__init__(optimizer, may_clear)
        self._rows: list[Sequence[Hyperparameters]] = []

    def add(
        self, prepared: PreparedStep, columns: Columns, addresses: list[bytes] | None = None
    ) -> None:
        number = self.part_count
        prepared.step.launch(columns, lambda _: self._rows[number])
        self._parts.append(prepared)

    def finish(self) -> None:
        capture = cast(CaptureContext, mode.capture)
        capture.conditions.append(self._still_fits)
        capture.invalidations.append(self._is_outdated)
        capture.before.append(self._derive_rows)
        capture.after.append(super().finish)

    def _still_fits(self) -> bool:
        optimizer = self.optimizer
        optimizer._refresh()
        self.groups = self._read_settings()
        configs = [config_of(optimizer, group) for group in self.groups]
        return not self._is_outdated() and all(part.configs == configs for part in self._parts)

    def _is_outdated(self) -> bool:
        version = self.optimizer._parameters.version
        return any(part.version != version or not part.has_its_clocks() for part in self._parts)

    def _derive_rows(self) -> None:
        self.optimizer._refuse_while_averaged("step()")
        derived = [part.next_rows(self.optimizer, self.groups) for part in self._parts]
        self._rows = [rows for rows, _ in derived]
        self._advances = [*chain(*(advances for _, advances in derived))]
