"""The cache of prepared work, for captures, optimizer steps, direct calls and Thinc alike.

An entry serves when its key is equal, and it passes any test that the caller adds. A key has
layouts and never addresses, so an entry stays good when its tensors move.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from .workspace import Workspace


_Entry = TypeVar("_Entry")


class Cache(Generic[_Entry]):
    """The most recently used entries, and the workspace that their recordings share."""

    def __init__(self, capacity: int, workspace: Workspace | None) -> None:
        self._capacity, self.workspace = capacity, workspace
        # The latest is first. The list is replaced and never changed, since threads share it.
        self._items: list[tuple[object, _Entry]] = []

    def find(self, key: object, fits: Callable[[_Entry], bool] | None = None) -> _Entry | None:
        items = self._items
        for item in items:
            if item[0] == key and (fits is None or fits(item[1])):
                if item is not items[0]:
                    self._items = [item, *[other for other in items if other is not item]]
                return item[1]
        return None

    def add(self, key: object, make: Callable[[], _Entry]) -> _Entry:
        self._items = self._items[: self._capacity - 1]  # Its memory is free for the new one.
        entry = make()
        self._items = [(key, entry), *self._items]
        return entry

    def discard(self, is_obsolete: Callable[[_Entry], bool]) -> None:
        self._items = [item for item in self._items if not is_obsolete(item[1])]

    def shrink(self) -> None:
        """When memory is short. Call it under the device's lock."""
        self._items = self._items[:1]
        if self.workspace is not None:
            self.workspace.release()
