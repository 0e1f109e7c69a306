"""Checks for settings. Each returns the value in its plain Python form, or names the setting."""

from collections.abc import Callable
from math import inf, nextafter
from typing import Any

import numpy as np

from .._dtypes import is_real


def number(name: str, value: Any) -> float:
    """Python's numbers, NumPy's scalars and 0-d arrays all count."""
    if isinstance(value, str):
        raise TypeError(f"{name} must be a number, not the string {value!r}")
    if isinstance(value, int | float) or getattr(value, "shape", None) == ():
        array = np.asarray(value)
        if is_real(array.dtype) and array.dtype.kind != "b":
            return float(array)
    raise TypeError(f"{name} must be a number, not {value!r}")


def _range(low: float, high: float, wording: str) -> Callable[[str, Any], float]:
    """A check for the numbers from `low` up to, but without, `high`."""

    def check(name: str, value: Any) -> float:
        real = value if type(value) is float else number(name, value)
        if not low <= real < high:
            raise ValueError(f"{name} must be {wording}, not {real}")
        return real

    return check


finite = _range(nextafter(-inf, 0), inf, "finite")
positive = _range(nextafter(0, 1), inf, "finite and above 0")
non_negative = _range(0.0, inf, "finite and at least 0")
below_one = _range(0.0, 1.0, "at least 0 and below 1")
up_to_one = _range(0.0, nextafter(1, 2), "from 0 to 1")


def limit(name: str, value: Any) -> float:
    """Infinity is allowed, to have a norm measured and nothing clipped."""
    real = number(name, value)
    if not real > 0:
        raise ValueError(f"{name} must be above 0, or None for no limit, not {real}")
    return real


def count(name: str, value: Any, least: int = 0) -> int:
    real = number(name, value)
    if not (least <= real < inf and real.is_integer()):
        raise ValueError(f"{name} must be a whole number, at least {least}, not {value}")
    return int(real)


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")


def check_nesterov(nesterov: bool, momentum: float, dampening: float) -> None:
    if nesterov and (momentum == 0 or dampening != 0):
        raise ValueError("nesterov needs a momentum above 0 and a dampening of 0")
