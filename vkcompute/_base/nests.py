"""Nests of tuples, lists and dicts, as functions take and return them. All else is a leaf."""

import copy
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

_is_nest: Callable[[type], bool] = lru_cache(maxsize=1024)(
    lambda kind: issubclass(kind, list | tuple | deque | Mapping)
)


class Outputs(dict[str, Any]):
    """A model's results, which are read by key, attribute or position, as transformers' are."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the model's output has {[*self]}, but no {name!r}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return (*self.values(),)[key] if isinstance(key, int | slice) else super().__getitem__(key)


def items_of(nest: Any) -> Iterator[tuple[Any, Any]]:
    """Its own items, each with its key or position."""
    return iter(nest.items()) if isinstance(nest, Mapping) else enumerate(nest)


def map_nest(convert: Callable[[Any], Any], value: Any) -> Any:
    """A new nest like this one, with its leaves converted."""
    kind = type(value)
    if not _is_nest(kind):
        return convert(value)
    if isinstance(value, list | tuple | deque):
        items = []
        for item in value:
            items.append(map_nest(convert, item) if _is_nest(type(item)) else convert(item))
        if isinstance(value, tuple):
            return getattr(kind, "_make", tuple)(items)
        if kind is list:
            return items
        twin = copy.copy(value)
        twin.clear()
        twin.extend(items)
        return twin
    result = copy.copy(value) if kind is not dict and isinstance(value, dict | UserDict) else {}
    for key, item in value.items():
        result[key] = map_nest(convert, item)
    return result


def walk(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The value and all the nests and leaves within, each with the keys that lead to it."""
    yield path, value
    if _is_nest(type(value)):
        for key, item in items_of(value):
            yield from walk(item, (*path, key))


def leaves_of(value: Any) -> list[Any]:
    if not _is_nest(type(value)):
        return [value]
    return [item for _, item in walk(value) if not _is_nest(type(item))]
