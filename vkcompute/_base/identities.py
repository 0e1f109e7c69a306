"""Tells in a few microseconds whether a list of thousands still has the same objects."""

from collections.abc import Iterable
from ctypes import c_char


def identities(items: Iterable[object]) -> bytes:
    """Their ids, which is what CPython's tuple of them holds. They mean nothing once one is freed.

    `==` on lists would compare the values of arrays, and `map(id, items)` takes ten times as long.
    """
    frozen = tuple(items)
    pointers = c_char * (tuple.__itemsize__ * len(frozen))
    return pointers.from_address(id(frozen) + tuple.__basicsize__).raw
