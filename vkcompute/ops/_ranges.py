"""Checks that indices and labels are in range, without waiting for the device where it can.

The kernels skip what is out of range in any case.
"""

from functools import partial

import numpy as np

from .._array import Array
from .._contents import extremes_of
from .._dtypes import INT32
from .._tape import local, setting
from ._launch import as_row_major, is_integer


def _first_source(array: Array) -> Array:
    """The array that these values were copied from, as long as it still has them."""
    while (origin := array._contents.origin) and origin[0]._contents.version == origin[1]:
        if array.size < array._strided.memory.size:
            break  # The source has values that this slice leaves out.
        array = origin[0]
    return array


def _known_to_fit(array: Array, count: int, ignored: int | None) -> bool:
    if (extremes := array._contents.extremes) is None:
        return not array.size
    lowest = extremes.next_lowest if extremes.lowest == ignored else extremes.lowest
    return lowest >= 0 and extremes.highest < count


def _check(array: Array, count: int, ignored: int | None, what: str) -> None:
    if _known_to_fit(array, count, ignored):
        return
    with setting(capturing=False):
        values = array.numpy()
    wide = values.astype(np.int64)
    wrong = wide[((wide < 0) | (wide >= count)) & (wide != ignored)]
    if wrong.size:
        raise IndexError(f"{what} {wrong[0]} is out of range: there are {count}, counted from 0")
    if type(array) is Array:
        array._contents.extremes = extremes_of(values)


def checked_indices(array: Array, count: int, what: str, ignored: int | None = None) -> Array:
    """As a row-major int32 array."""
    if not is_integer(array) or array.dtype == np.bool_:
        raise TypeError(f"each {what} must be an integer, not {array.dtype}")
    source, tape = _first_source(array), local.tape
    check = partial(_check, source, count, ignored, what)
    if tape is None:
        check()
    elif not tape.capture.writes_to(source._strided.memory):
        tape.before.append(check)
    elif not _known_to_fit(source, count, ignored):
        tape.after.append(source._contents.changed)
        tape.checks.append(check)
    return as_row_major(array, INT32)
