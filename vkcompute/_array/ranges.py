"""Checks that integers are in range, without waiting for the device where it can.

The host knows the bounds of what it has uploaded. Other values are read back.
"""

import numpy as np

from .._base.dtypes import BOOL, INT64, HostArray
from .._base.tensor import Bounds, Storage, Tensor, bounds_of
from .._engine.trace import local
from .._kernels.op import Operand
from .modes import ValueCheck, mode

_INT32 = np.iinfo(np.int32)


def check_now(tensor: Tensor, check: ValueCheck) -> None:
    storage = tensor.storage
    if storage.bounds is None or not check.fit(storage.bounds):
        values = storage.backend.download(tensor)
        check.verify(values)
        if tensor.whole:
            storage.bounds = bounds_of(values)


def check_values(tensor: Tensor, check: ValueCheck) -> None:
    """In a capture it runs before each replay if the values exist by then, and else after it."""
    storage, capture = tensor.storage, mode.capture
    if not tensor.size:
        return
    if capture is None:
        return check_now(tensor, check)
    trace = capture.trace
    for source in (storage.origin if _sees_all(tensor) else None, tensor):
        if source is not None and (slot := trace.slot(source.storage)) not in trace.written:
            return capture.input_checks.append((Operand(slot, source.layout), check))
    if storage.bounds is None or not check.fit(storage.bounds):
        (copy,) = storage.backend.allocate([(tensor.shape, tensor.layout.type)])
        trace.own(copy.storage)
        capture.later_checks.append((storage.backend.copy(tensor, copy), check))


def _sees_all(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.storage.nbytes


def note_copy(source: Tensor, copy: Storage) -> None:
    """What is known of integers holds for their copy. A replay may find other values outside it."""
    trace = local.trace
    if trace is None or trace.is_temporary(source.storage):
        copy.bounds = source.storage.bounds
    if trace is not None:
        copy.origin = (_sees_all(source) and source.storage.origin) or source


def check_indices(tensor: Tensor, count: int, what: str, ignored: int | None = None) -> None:
    type_ = tensor.layout.type
    if not type_.is_integer or type_ is BOOL:
        raise TypeError(f"each {what} must be an integer, not {type_}")

    def fit(bounds: Bounds) -> bool:
        lowest = bounds.next_lowest if bounds.lowest == ignored else bounds.lowest
        return lowest >= 0 and bounds.highest < count

    def verify(values: HostArray) -> None:
        wide = values.astype(np.int64)
        if (wrong := wide[((wide < 0) | (wide >= count)) & (wide != ignored)]).size:
            raise IndexError(
                f"{what} {wrong[0]} is out of range: there are {count}, counted from 0"
            )

    check_values(tensor, ValueCheck(fit, verify))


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
