"""The cache of prepared work, for captures, optimizer steps, direct calls and Thinc alike.

There is one rule: an entry serves when its key is equal and its own guards hold. A key has layouts
and never addresses, so an entry stays good when its tensors move.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .._base.finalizers import Registry
from .._vulkan.gpu import Gpu
from .workspace import Workspace

_Entry = TypeVar("_Entry")
_caches: "Registry[Cache[Any]]" = Registry()


class Cache(Generic[_Entry]):
    """The most recently used entries, and the workspace that their recordings share."""

    def __init__(self, backend: object, capacity: int) -> None:
        self._backend, self._capacity = backend, capacity
        # The latest is first. The list is replaced and never changed, since threads share it.
        self._items: list[tuple[object, _Entry]] = []
        self.workspace = Workspace(backend) if isinstance(backend, Gpu) else None
        _caches.add(self)

    def find(self, key: object, guards: Callable[[_Entry], bool] | None = None) -> _Entry | None:
        items = self._items
        for item in items:
            if item[0] == key and (guards is None or guards(item[1])):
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


def shrink_caches(backend: object) -> None:
    """When memory is short: each cache keeps its latest entry, and gives up its workspace."""
    for cache in _caches.members():
        if cache._backend is backend and cache.workspace is not None:
            cache._items = cache._items[:1]
            cache.workspace.release()
