"""Checks that integers are in range, without waiting for the device where it can.

The host knows the bounds of what it has uploaded. Other values are read back or, in a capture, set
the device's flag.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from .._base.dtypes import BOOL, INT64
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
from .._kernels.value_check import ValueCheck
from .modes import mode


def check_now(tensor: Tensor, check: ValueCheck) -> None:
    storage = tensor.storage
    if not check.fits(storage.bounds) and storage.backend.has_values:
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
        if check.fits(source.storage.bounds):
            return None
        source = source.storage.backend.download(source)
    if source.shape != layout.shape or not layout.contiguous:
        source = strided_view(np.ascontiguousarray(source), layout)
    return check.verify(source)


def check_values(tensor: Tensor, check: ValueCheck) -> None:
    """In a capture it runs at once if the values exist, and else on the device."""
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
    key = storage.serial_number, storage.version, tensor.layout, check
    if not check.fits(storage.bounds) and key not in capture.device_checks:
        capture.device_checks.add(key)
        storage.backend.flag.set_if_wrong(tensor, check)
    return None


def _origin(trace: Trace, tensor: Tensor) -> tuple[int, Layout]:
    """Its slot and layout, or those of the integers that it is still a whole copy of."""
    storage = tensor.storage
    own = trace.slot(storage, may_be_new=False), tensor.layout
    is_whole_copy = tensor.nbytes == storage.nbytes and not storage.version
    return trace.origins.get(own[0], own) if is_whole_copy else own


def lasting_bounds(tensor: Tensor) -> Bounds | None:
    """Its bounds, or None for an array from outside a trace, which a replay may find changed."""
    is_fixed = local.trace is None or tensor.storage.memory is UNALLOCATED
    return tensor.storage.bounds if is_fixed else None


def note_copy(source: Tensor, copy: Storage) -> None:
    """What is known of integers holds for their copy."""
    copy.bounds = lasting_bounds(source)
    if (trace := local.trace) is not None:
        trace.origins[trace.slot(copy)] = _origin(trace, source)


def check_indices(tensor: Tensor, count: int, what: str, ignored: int | None = None) -> None:
    type_ = tensor.layout.type
    if not type_.is_integer or type_ is BOOL:
        raise TypeError(f"each {what} must be an integer, not {type_}")
    check_values(tensor, _index_check(count, what, ignored))


@lru_cache(maxsize=256)
def _index_check(count: int, what: str, ignored: int | None) -> ValueCheck:
    message = f"{what} {{}} is out of range: there are {count}, counted from 0"
    return ValueCheck(0, count - 1, IndexError, message, ignored)


_FITS_INT32 = ValueCheck(
    -(2**31),
    2**31 - 1,
    ValueError,
    "the integer {} is beyond the range of int32, in which operations on integers work; use "
    "astype(np.float32)",
)


def check_fits_int32(tensor: Tensor) -> None:
    if tensor.layout.type is INT64:
        check_values(tensor, _FITS_INT32)
