"""Nests of tuples, lists and dicts, as functions take and return them."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def map_nest(convert: Callable[[Any], Any], value: Any) -> Any:
    """The same nest of tuples, lists and dicts, with everything else converted."""
    if isinstance(value, list | tuple):
        items = [map_nest(convert, item) for item in value]
        return getattr(value, "_make", list if isinstance(value, list) else tuple)(items)
    if isinstance(value, Mapping):
        return {key: map_nest(convert, item) for key, item in value.items()}
    return convert(value)


def leaves_of(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | deque | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves_of(item)
    else:
        yield value
