"""A step inside a captured function. The host's part of it runs around each replay."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from .._array.array import Operators
from .._array.modes import CaptureContext, trace_hooks
from .._base.errors import Error
from .._base.finalizers import Registry
from .._kernels.update.rule import Columns, Hyperparameters
from ._core import OptimizerCore
from ._prepared import PreparedStep, config_of
from ._settings import Settings
from ._timeline import Advances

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


def prepare_capture(capture: CaptureContext, optimizer: OptimizerCore) -> None:
    if optimizer in capture.stepped:
        raise Error("a captured function can take only one step of each optimizer")
    capture.stepped.add(optimizer)
    for entry in optimizer._parameters.entries:
        if not isinstance(entry.parameter, Operators | np.ndarray):  # Ours report themselves.
            capture.guards.follow(entry.parameter, entry.label, ["data", "grad"])


class CapturedStep:
    def __init__(
        self,
        capture: CaptureContext,
        optimizer: OptimizerCore,
        prepared: PreparedStep,
        columns: Columns,
        groups: list[Settings],
    ) -> None:
        self._optimizer, self._prepared, self._groups = optimizer, prepared, groups
        self._rows: Sequence[Hyperparameters] = ()
        self._advances: Advances = ()
        prepared.update.step.launch(columns, lambda _: self._rows)
        capture.conditions.append(self._still_fits)
        capture.invalidations.append(self._is_outdated)
        capture.before.append(self._derive_rows)
        capture.after.append(self._count)

    def _still_fits(self) -> bool:
        optimizer = self._optimizer
        optimizer._refresh()
        self._groups = optimizer._current_settings()
        return (
            not self._is_outdated()
            and [config_of(optimizer, group) for group in self._groups] == self._prepared.configs
        )

    def _is_outdated(self) -> bool:
        return (
            self._optimizer._parameters.version != self._prepared.version
            or not self._prepared.has_its_clocks()
        )

    def _derive_rows(self) -> None:
        self._optimizer._refuse_while_averaged("step()")
        self._rows, self._advances = self._prepared.next_rows(self._optimizer, self._groups)

    def _count(self) -> None:
        may_skip = self._prepared.clipping.skip_nonfinite
        self._optimizer._timeline.record(
            self._advances, self._prepared.update.step.read_norm, may_skip
        )
