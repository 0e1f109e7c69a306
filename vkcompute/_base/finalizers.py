"""Clean-up after an object has gone, at a moment of the owner's choosing.

`__del__` would run at any time, even under the device's lock, and Python discards a Ctrl-C that
arrives inside it. Here only a callback written in C runs then, and queues the action.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Member = TypeVar("_Member")


class Finalizers:
    def __init__(self) -> None:
        self._actions: dict[object, tuple[Callable[[Any], object], Any, object]] = {}
        self.due: deque[object] = deque()

    def add(self, owner: object, action: Callable[[Any], object], argument: Any) -> None:
        """Once `owner` is gone, `run` calls `action(argument)`. Neither may refer to the owner."""
        reference = weakref.ref(owner, self.due.append)
        self._actions[id(reference)] = action, argument, reference

    def run(self) -> None:
        while self.due:
            try:
                reference = self.due.popleft()
            except IndexError:  # Another thread took the last one.
                return
            action, argument, _ = self._actions.pop(id(reference))
            action(argument)


class Registry(Generic[_Member]):
    """Objects that are alive. Unlike a WeakSet, it can be listed while another thread adds."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[_Member]] = set()

    def add(self, member: _Member) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def members(self) -> list[_Member]:
        members = [reference() for reference in self._references.copy()]
        return [member for member in members if member is not None]
