"""What an optimizer remembers of each parameter."""

from typing import Any, NamedTuple

import numpy as np

from .._array.array import Array
from .._base.checks import finite, non_negative, up_to_one
from ..learning._packed import StateArray

AVERAGE = "average"  # the name of the weights' moving average among the states


class Progress(NamedTuple):
    """The part of a parameter's state that stays on the host."""

    step: int = 0
    untouched: frozenset[str] = frozenset()  # arrays that no step has written yet
    numbers: tuple[tuple[str, float], ...] = ()  # by name, for the rules that keep any


def checked_number(name: str, value: Any) -> float:
    return {"mu_product": up_to_one, "prev_loss": finite}.get(name, non_negative)(name, value)


class Clock:
    """Shared by the parameters that move in step, so that one assignment advances them all."""

    __slots__ = ("members", "progress")

    def __init__(self, progress: Progress, members: int = 1) -> None:
        self.members = members  # when it was made
        self.progress = progress


class Entry:
    """One parameter of an optimizer, with its state."""

    __slots__ = ("arrays", "clock", "group", "is_array", "label", "mask", "name", "parameter")

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter
        self.is_array = isinstance(parameter, np.ndarray | Array)
        self.name: str | None = None
        self.label = ""
        self.group = 0
        self.mask: Array | None = None
        self.reset()

    def reset(self) -> None:
        self.arrays: dict[str, StateArray] = {}
        self.clock = Clock(Progress())

    @property
    def data(self) -> Any:
        return self.parameter if self.is_array else self.parameter.data

    def visible_state(self) -> dict[str, Any]:
        progress = self.clock.progress
        arrays = {name: a for name, a in self.arrays.items() if name not in progress.untouched}
        numbers = {"step": progress.step, **dict(progress.numbers)}
        return numbers | arrays if progress.step or arrays else {}
