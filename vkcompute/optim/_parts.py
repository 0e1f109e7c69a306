"""A step that is under way. `step()` takes it in one part, and `minimize()` in several."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from .._kernels.update.norms import combined
from .._kernels.update.rule import Columns
from ..learning._step import NormReader
from ._core import OptimizerCore
from ._prepared import PreparedStep
from ._settings import Settings
from ._state import Clock, Progress


class StepInParts:
    """Each part runs as it is added. The step counts once it is finished."""

    def __init__(self, optimizer: OptimizerCore, may_clear: bool) -> None:
        self.optimizer, self._may_clear = optimizer, may_clear
        self.groups = self._read_settings()
        self._parts: list[PreparedStep] = []
        self._advances: list[tuple[Clock, Progress]] = []

    def _read_settings(self) -> list[Settings]:
        groups = self.optimizer._current_settings()
        return groups if self._may_clear else [group | {"clear_grad": False} for group in groups]

    @property
    def part_count(self) -> int:
        return len(self._parts)

    def add(
        self, prepared: PreparedStep, columns: Columns, addresses: list[bytes] | None = None
    ) -> None:
        rows, advances = prepared.next_rows(self.optimizer, self.groups)
        prepared.run(columns, rows, addresses)
        self._parts.append(prepared)
        self._advances += advances

    def finish(self) -> None:
        readers = [*filter(None, map(attrgetter("step.read_norm"), self._parts))]
        read = partial(_total_norm, readers) if len(readers) > 1 else next(iter(readers), None)
        may_skip = bool(readers) and self._parts[0].clipping.skip_nonfinite
        self.optimizer._timeline.record(self._advances, read, may_skip)


def _total_norm(readers: Sequence[NormReader]) -> float:
    return combined([read() for read in readers])
