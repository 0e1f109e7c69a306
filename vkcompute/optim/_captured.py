"""A step inside a captured function. A static replay repeats the host's part of it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from .._array.modes import Capture, mode, refuse_in_static
from .._kernels.update.rule import Columns, Hyperparameters
from ._core import OptimizerCore
from ._parts import StepInParts
from ._prepared import PreparedStep, config_of
from ._state import Entry, Progress


def begin_step(optimizer: OptimizerCore, may_clear: bool = True) -> StepInParts:
    """Eager or captured, as the thread is."""
    capture = mode.capture
    if capture is not None and capture.is_static:
        if optimizer in capture.settings:
            refuse_in_static("take two steps of one optimizer")
        capture.settings[optimizer] = partial(_given_settings, optimizer)
    if capture is None or capture.trace is None:
        return StepInParts(optimizer, may_clear)
    return CapturedStep(optimizer, may_clear, capture)


def _given_settings(optimizer: OptimizerCore) -> list[list[Any]]:
    """Numbers by their values, and all else by its identity."""
    return [
        [x if isinstance(x, int | float) else id(x) for x in group.values()]
        for group in optimizer.param_groups
    ]


def depend_on_parameters(optimizer: OptimizerCore) -> None:
    """A static function is traced again once the optimizer has other parameters."""
    if mode.capture is not None and mode.capture.is_static:
        parameters, version = optimizer._parameters, optimizer._parameters.version
        mode.capture.conditions.append(
            lambda: parameters.version == version and not parameters.were_edited()
        )


def _set_back(clocks: Sequence[tuple[Entry, Progress]]) -> None:
    for entry, progress in clocks:
        entry.clock.progress = progress


class CapturedStep(StepInParts):
    """Its parts join the trace. It counts at once, and is taken back if the call fails."""

    def __init__(self, optimizer: OptimizerCore, may_clear: bool, capture: Capture) -> None:
        super().__init__(optimizer, may_clear)
        self._rows: list[Sequence[Hyperparameters]] = []
        self._capture: Any = capture
        self._checked_groups, self._version = self.groups, optimizer._parameters.version

    def add(
        self, prepared: PreparedStep, columns: Columns, addresses: list[bytes] | None = None
    ) -> None:
        rows, advances = prepared.next_rows(self.optimizer, self.groups)
        number = len(self._rows)
        self._rows.append(rows)
        prepared.step.launch(columns, lambda _: self._rows[number])
        self._parts.append(prepared)
        self._advances += advances

    def finish(self) -> None:
        optimizer, capture, self._capture = self.optimizer, self._capture, None
        clocks = [(entry, entry.clock.progress) for entry in optimizer._parameters.entries]
        capture.undo += [optimizer._timeline.bookmark(), partial(_set_back, clocks)]
        super().finish()
        if capture.is_static:
            capture.conditions.append(self._prepare_to_repeat)
            capture.after.append(super().finish)

    def _prepare_to_repeat(self) -> bool:
        """Derives the next step's hyperparameters, if that step does the same work."""
        optimizer, parameters = self.optimizer, self.optimizer._parameters
        if parameters.version != self._version or optimizer._averaging or parameters.were_edited():
            return False
        self.groups = self._read_settings()
        if self.groups != self._checked_groups:
            configs = [config_of(optimizer, group) for group in self.groups]
            if any(part.configs != configs for part in self._parts):
                return False
            self._checked_groups = self.groups
        self._rows, self._advances = [], []
        for part in self._parts:
            if not part.has_its_clocks():
                return False
            rows, advances = part.next_rows(optimizer, self.groups)
            self._rows.append(rows)
            self._advances += advances
        return True
