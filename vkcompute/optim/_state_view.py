"""`Optimizer.state`: a view of each parameter's state, as torch's dict of dicts."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from .._array.array import Array
from .._base.checks import count
from ..learning._packed import Packed
from ._core import OptimizerCore
from ._state import Clock, Entry, checked_number


class ParameterState(Mapping[str, Any]):
    """One parameter's state. Assigning to a key copies the value into it."""

    def __init__(self, optimizer: OptimizerCore, entry: Entry) -> None:
        self._optimizer = optimizer
        self._entry = entry

    def _items(self) -> dict[str, Any]:
        self._optimizer._timeline.settle()
        return self._optimizer._shown(self._entry.visible_state())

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
        if isinstance(self[key], list):
            raise TypeError(f"{key} is a list, so it can be changed only through load_state_dict")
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

    def __init__(self, optimizer: OptimizerCore) -> None:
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
