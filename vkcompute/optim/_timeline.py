"""An optimizer's place in time: the steps taken and skipped, and its schedules' values there."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import isfinite
from typing import Any

from .._base.interrupts import held
from ._schedule import Stateful
from ._state import Clock, Progress

NormReader = Callable[[], float]
Advances = Sequence[tuple[Clock, Progress]]


class Drawn:
    """The values of an iterator so far. A skipped step or a checkpoint may need one again."""

    def __init__(self, iterator: Iterator[Any], values: Sequence[Any] = ()) -> None:
        self.iterator = iterator
        self.start: int | None = None  # the step that gets the first value, once one has asked
        self._values = list(values)

    def up_to(self, index: int) -> list[Any]:
        while len(self._values) <= index:
            try:
                self._values.append(next(self.iterator))
            except StopIteration:
                break
        return self._values


class Timeline:
    """Whether a step was skipped is asked of the device only when the answer is needed."""

    def __init__(self) -> None:
        self.steps_taken = 0
        self.skipped_steps = 0
        self.read_norm: NormReader | None = None
        self._undecided: Advances | None = None
        self._drawn: dict[int, Drawn] = {}

    def __getstate__(self) -> dict[str, Any]:
        self.settle()  # A copy could no longer ask the device.
        return vars(self) | {"read_norm": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.continue_from(self._drawn.values())

    def record(self, advances: Advances, read_norm: NormReader | None, may_skip: bool) -> None:
        self.read_norm = read_norm
        if may_skip:
            self._undecided = advances
            return
        for clock, progress in advances:
            clock.progress = progress
        self.steps_taken += 1

    def bookmark(self) -> Callable[[], None]:
        """Calling the result goes back to here. The caller sets back the clocks."""
        return partial(vars(self).update, vars(self).copy())

    def settle(self) -> None:
        if self._undecided is not None and self.read_norm is not None:
            with held:
                if isfinite(self.read_norm()):
                    self.record(self._undecided, self.read_norm, may_skip=False)
                else:
                    self.skipped_steps += 1
                self._undecided = None

    def drawn(self, iterator: Iterator[Any]) -> Drawn:
        if id(iterator) not in self._drawn:
            self._drawn[id(iterator)] = Drawn(iterator)
        return self._drawn[id(iterator)]

    def all_drawn(self) -> list[Drawn]:
        return list(self._drawn.values())

    def continue_from(self, copies: Iterable[Drawn]) -> None:
        """For a copy of an optimizer, whose iterators are other objects and are partly used."""
        self._drawn = {id(drawn.iterator): drawn for drawn in copies}

    @contextmanager
    def peeking(self) -> Iterator[None]:
        """An iterator that is first asked within this block has still not started after it."""
        started = {key for key, drawn in self._drawn.items() if drawn.start is not None}
        try:
            yield
        finally:
            for key in self._drawn.keys() - started:
                self._drawn[key].start = None

    def value(self, name: str, schedule: Any) -> Any:
        step = self.steps_taken
        if isinstance(schedule, Stateful):
            schedule._asked_by(self)
        if callable(schedule):
            return schedule(step)
        if isinstance(schedule, Iterator):
            drawn = self.drawn(schedule)
            if drawn.start is None:
                drawn.start = step
            step = max(0, step - drawn.start)
            schedule = drawn.up_to(step)
        if not len(schedule):
            raise ValueError(f"the schedule for {name} is empty")
        return schedule[min(step, len(schedule) - 1)]
