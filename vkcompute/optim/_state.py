"""What an optimizer remembers of each parameter, and `Optimizer.state`, the view of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._array import Array
from ..learning._numbers import count

if TYPE_CHECKING:
    from ._parameters import Parameters


class Progress(NamedTuple):
    """The part of a parameter's state that stays on the host."""

    step: int = 0
    untouched: frozenset[str] = frozenset()  # arrays that no step has written yet


class Clock:
    """Shared by the parameters that move in step, so that one assignment advances them all."""

    __slots__ = ("progress",)

    def __init__(self, progress: Progress) -> None:
        self.progress = progress


class Entry:
    """One parameter of an optimizer, with its state."""

    __slots__ = ("arrays", "clock", "group", "is_array", "label", "name", "parameter")

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter
        self.is_array = isinstance(parameter, np.ndarray | Array)
        self.name: str | None = None
        self.label = ""
        self.group = 0
        self.reset()

    def reset(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.clock = Clock(Progress())

    @property
    def data(self) -> Any:
        return self.parameter if self.is_array else self.parameter.data

    def visible_state(self) -> dict[str, Any]:
        progress = self.clock.progress
        arrays = {name: a for name, a in self.arrays.items() if name not in progress.untouched}
        return {"step": progress.step, **arrays} if progress.step or arrays else {}


class ParameterState(Mapping[str, Any]):
    """One parameter's state. Assigning to a key copies the value into it."""

    def __init__(self, parameters: Parameters, entry: Entry) -> None:
        self._parameters = parameters
        self._entry = entry

    def __getitem__(self, key: str) -> Any:
        return self._entry.visible_state()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "step":
            self._entry.clock = Clock(self._entry.clock.progress._replace(step=count(key, value)))
            self._parameters.version += 1
        else:
            self[key].write(value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entry.visible_state())

    def __len__(self) -> int:
        return len(self._entry.visible_state())

    def __repr__(self) -> str:
        return repr(self._entry.visible_state())


class State(MutableMapping[Any, ParameterState]):
    """Keyed by a parameter or its id. It lists those that have been stepped.

    Deleting a key starts that parameter afresh.
    """

    def __init__(self, parameters: Parameters, refresh: Callable[[], None]) -> None:
        self._parameters = parameters
        self._refresh = refresh

    def _entry(self, key: Any) -> Entry | None:
        identity = key if isinstance(key, int) else id(key)
        if identity not in self._parameters.by_id:
            self._refresh()
        return self._parameters.by_id.get(identity)

    def __getitem__(self, key: Any) -> ParameterState:
        entry = self._entry(key)
        if entry is None:
            raise KeyError("that is not a parameter of this optimizer, nor the id of one")
        return ParameterState(self._parameters, entry)

    def __contains__(self, key: Any) -> bool:
        entry = self._entry(key)
        return entry is not None and bool(entry.visible_state())

    def __setitem__(self, key: Any, value: ParameterState) -> None:
        raise TypeError("assign to one key of a parameter's state, as in state[p]['step'] = 0")

    def __delitem__(self, key: Any) -> None:
        self[key]._entry.reset()
        self._parameters.version += 1

    def __iter__(self) -> Iterator[Any]:
        self._refresh()
        return iter([e.parameter for e in self._parameters.entries if e.visible_state()])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def clear(self) -> None:
        for parameter in self:
            del self[parameter]
