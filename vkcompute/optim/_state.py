"""What an optimizer remembers of each parameter, and `Optimizer.state`, the view of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._array import Array
from .._checks import count, non_negative, up_to_one
from ..learning._packed import Packed, StateArray

if TYPE_CHECKING:
    from ._optimizer import Optimizer


class Progress(NamedTuple):
    """The part of a parameter's state that stays on the host."""

    step: int = 0
    untouched: frozenset[str] = frozenset()  # arrays that no step has written yet
    numbers: tuple[tuple[str, float], ...] = ()  # by name, for the rules that keep any


def checked_number(name: str, value: Any) -> float:
    return (up_to_one if name == "mu_product" else non_negative)(name, value)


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


class ParameterState(Mapping[str, Any]):
    """One parameter's state. Assigning to a key copies the value into it."""

    def __init__(self, optimizer: Optimizer, entry: Entry) -> None:
        self._optimizer = optimizer
        self._entry = entry

    def _items(self) -> dict[str, Any]:
        self._optimizer._timeline.settle()
        return self._entry.visible_state()

    def __getitem__(self, key: str) -> Any:
        items = self._items()
        if key not in items:
            held = f"only {list(items)}" if items else "no state before its first step"
            raise KeyError(f"{key}: {self._entry.label} has {held}")
        return items[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(self[key], Array | Packed):
            self[key].write(value)
            return
        progress = self._entry.clock.progress
        if key == "step":
            progress = progress._replace(step=count(key, value))
        else:
            numbers = dict(progress.numbers) | {key: checked_number(key, value)}
            progress = progress._replace(numbers=tuple(numbers.items()))
        self._entry.clock = Clock(progress)
        self._optimizer._parameters.version += 1

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __len__(self) -> int:
        return len(self._items())

    def __repr__(self) -> str:
        return repr(self._items())


class State(MutableMapping[Any, ParameterState]):
    """Keyed by a parameter, its id or its name. It lists those that have been stepped.

    Deleting a key starts that parameter afresh.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __getitem__(self, key: Any) -> ParameterState:
        entry = self._optimizer._entry(key)
        if entry is None:
            raise KeyError("that is not a parameter of this optimizer, nor the id or name of one")
        return ParameterState(self._optimizer, entry)

    def __contains__(self, key: Any) -> bool:
        return bool(self.get(key))

    def __setitem__(self, key: Any, value: ParameterState) -> None:
        raise TypeError("assign to one key of a parameter's state, as in state[p]['step'] = 0")

    def __delitem__(self, key: Any) -> None:
        self[key]._entry.reset()
        self._optimizer._parameters.version += 1

    def __iter__(self) -> Iterator[Any]:
        return iter([e.parameter for e in self._optimizer._entries() if e.visible_state()])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def clear(self) -> None:
        for parameter in self:
            del self[parameter]
