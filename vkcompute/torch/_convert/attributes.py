"""The Python state of a torch model, which a trace must neither change nor quietly freeze."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._base.nests import leaves_of

_CONTAINERS = list, set, deque, dict, OrderedDict, defaultdict
_TRACED = torch.Tensor, torch.SymInt
_WATCHED = (*_TRACED, *_CONTAINERS, tuple, int, float, str)
_TORCHS_OWN = vars(torch.nn.Module())


class Snapshot:
    """One module's attributes, and the items of those that are containers.

    torch keeps submodules, weights and hooks in such containers too.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.attributes = module, dict(vars(module))
        self._buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        self._items = {
            name: _items_of(x) for name, x in self.attributes.items() if type(x) in _CONTAINERS
        }

    def restore(self) -> None:
        vars(self.module).clear()
        vars(self.module).update(self.attributes)
        for name, items in self._items.items():
            container = self.attributes[name]
            container.clear()
            (getattr(container, "extend", None) or container.update)(items)

    def replaced_buffers(self) -> Iterator[tuple[str, torch.Tensor | None, Any]]:
        """Each with its name, its old tensor and its new one."""
        now = dict(self.module.named_buffers(recurse=False, remove_duplicate=False))
        for name in self._buffers | now:
            if (old := self._buffers.get(name)) is not now.get(name):
                yield name, old, now.get(name)

    def changes(self) -> Iterator[tuple[str, Any]]:
        """The name and old value of each plain attribute that has changed."""
        for name, new in vars(self.module).items():
            old = self.attributes.get(name)
            if name in _TORCHS_OWN or not isinstance(new, _WATCHED):
                continue
            if name in self._items and new is old:
                if _outline(_items_of(new)) != _outline(self._items[name]):
                    yield name, old
            elif new is not old and (isinstance(new, _TRACED) or _outline(new) != _outline(old)):
                yield name, old


def _items_of(container: Any) -> list[Any]:
    return [*(container.items() if isinstance(container, dict) else container)]


def _outline(value: Any) -> list[Any]:
    """Enough to tell counters and lengths apart."""
    return [x if isinstance(x, int | float | str) else None for x in leaves_of(value)]


@contextmanager
def restoring(modules: Iterable[torch.nn.Module]) -> Iterator[list[Snapshot]]:
    snapshots = [*map(Snapshot, modules)]
    try:
        yield snapshots
    finally:
        for snapshot in snapshots:
            snapshot.restore()
