"""Checks that integers are in range, without waiting for the device where it can.

The host knows the bounds of what it has uploaded. Other values are read back.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from .._base.dtypes import BOOL, INT64, HostArray
from .._base.tensor import (
    UNALLOCATED,
    Bounds,
    Layout,
    Storage,
    Tensor,
    bounds_of,
    strided,
    strided_view,
)
from .._engine.trace import Trace, local
from .modes import ValueCheck, mode

_INT32 = np.iinfo(np.int32)


def check_now(tensor: Tensor, check: ValueCheck) -> None:
    storage = tensor.storage
    if storage.bounds is None or not check.fit(storage.bounds):
        values = storage.backend.download(tensor)
        check.verify(values)
        if tensor.whole:
            storage.bounds = bounds_of(values)


def check_source(source: Any, layout: Layout, check: ValueCheck) -> None:
    """Of a trace's slot before any replay. `source` is the external, or else what is fed."""
    if type(source) is Storage:
        return check_now(Tensor(source, layout).at(layout), check)
    if type(source) is Tensor:  # The layout is of its row-major copy.
        if source.layout.contiguous:
            offset = source.layout.offset + layout.offset
            own = strided(layout.shape, layout.strides, offset, layout.type)
            return check_now(source.at(own), check)
        if source.storage.bounds is not None and check.fit(source.storage.bounds):
            return None
        source = source.storage.backend.download(source)
    if source.shape != layout.shape or not layout.contiguous:
        source = strided_view(np.ascontiguousarray(source), layout)
    return check.verify(source)


def check_values(tensor: Tensor, check: ValueCheck) -> None:
    """In a capture it runs at once if the values exist, and else after the replay."""
    storage, capture = tensor.storage, mode.capture
    if not tensor.layout.size:
        return None
    if capture is None or (trace := capture.trace) is None:
        return check_now(tensor, check)
    slot, layout = _origin(trace, tensor)
    source = trace.feeds.get(slot, trace.externals.get(slot))
    if slot not in trace.written and not callable(source):
        if (slot, layout, check) not in capture.input_checks:
            check_source(source, layout, check)
            capture.input_checks[slot, layout, check] = None
        return None
    if storage.bounds is None or not check.fit(storage.bounds):
        capture.later_checks.append((storage.backend.copy(tensor), check))
    return None


def _origin(trace: Trace, tensor: Tensor) -> tuple[int, Layout]:
    """Its slot and layout, or those of the integers that it is still a whole copy of."""
    storage = tensor.storage
    own = trace.slot(storage, may_be_new=False), tensor.layout
    is_whole_copy = tensor.nbytes == storage.nbytes and not storage.version
    return trace.origins.get(own[0], own) if is_whole_copy else own


def note_copy(source: Tensor, copy: Storage) -> None:
    """What is known of integers holds for their copy. A replay may find other values outside it."""
    trace = local.trace
    if trace is None or source.storage.memory is UNALLOCATED:
        copy.bounds = source.storage.bounds
    if trace is not None:
        trace.origins[trace.slot(copy)] = _origin(trace, source)


def check_indices(tensor: Tensor, count: int, what: str, ignored: int | None = None) -> None:
    type_ = tensor.layout.type
    if not type_.is_integer or type_ is BOOL:
        raise TypeError(f"each {what} must be an integer, not {type_}")
    check_values(tensor, _index_check(count, what, ignored))


@lru_cache(maxsize=256)
def _index_check(count: int, what: str, ignored: int | None) -> ValueCheck:
    def fit(bounds: Bounds) -> bool:
        lowest = bounds.next_lowest if bounds.lowest == ignored else bounds.lowest
        return lowest >= 0 and bounds.highest < count

    def verify(values: HostArray) -> None:
        wide = values.astype(np.int64)
        if (wrong := wide[((wide < 0) | (wide >= count)) & (wide != ignored)]).size:
            raise IndexError(
                f"{what} {wrong[0]} is out of range: there are {count}, counted from 0"
            )

    return ValueCheck(fit, verify)


def _verify_int32(values: HostArray) -> None:
    if (wrong := values[(values < _INT32.min) | (values > _INT32.max)]).size:
        raise ValueError(
            f"the integer {wrong[0]} is beyond the range of int32, in which operations on integers "
            "work; use astype(np.float32)"
        )


_FITS_INT32 = ValueCheck(
    lambda b: b.lowest >= _INT32.min and b.highest <= _INT32.max, _verify_int32
)


def check_fits_int32(tensor: Tensor) -> None:
    if tensor.layout.type is INT64:
        check_values(tensor, _FITS_INT32)
