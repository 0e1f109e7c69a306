"""Chooses the device for an update."""

from collections.abc import Sequence
from typing import Any

from .._array import Array
from .._compute import Compute, named_compute
from .._devices import device_name, warn_once
from .._dtypes import FLOAT64


def compute_for(values: Sequence[Any], dtypes: Sequence[Any], device: Any) -> Compute:
    """Device arrays among the values decide. `dtypes` are those of the weights."""
    resident = next((value for value in values if isinstance(value, Array)), None)
    if resident is not None:
        return _compute_of(resident, device)
    if (
        not isinstance(device, Compute)
        and device_name(device, default="auto") == "auto"
        and any(dtype.name == FLOAT64.name for dtype in set(dtypes))
    ):
        warn_once("vkcompute updates float64 weights on the CPU. Use float32 to run on Vulkan.")
        return Compute("cpu")
    return named_compute(device)


def _compute_of(array: Array, device: Any) -> Compute:
    own = array._compute
    if isinstance(device, Compute) or (
        device is not None and device_name(device, default="") not in ("auto", own.backend)
    ):
        wanted = named_compute(device)
        if wanted._backend is not own._backend:
            raise ValueError(f"device {wanted.device!r} was asked for, but {array} is elsewhere")
        return wanted
    return own._reopened()
