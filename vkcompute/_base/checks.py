"""Checks for arguments. Each returns the value in its plain form, or names the argument."""

import operator
from collections.abc import Callable, Sequence
from math import inf, nextafter
from typing import Any

import numpy as np

from .dtypes import HostArray, is_real
from .tensor import Shape

Check = Callable[[str, Any], Any]


def number(name: str, value: Any) -> float:
    """Python's numbers, NumPy's scalars and 0-d arrays all count."""
    if isinstance(value, str):
        raise TypeError(f"{name} must be a number, not the string {value!r}")
    if isinstance(value, int | float) or getattr(value, "shape", None) == ():
        array = np.asarray(value)
        if is_real(array.dtype) and array.dtype.kind != "b":
            return float(array)
    raise TypeError(f"{name} must be a number, not {value!r}")


def constant(name: str, value: Any) -> float:
    """A number that an operation's kernel gets as a float32, with no gradient."""
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name} cannot be trained, so it must not have requires_grad")
    if not abs(own := number(name, value)) <= float(np.finfo(np.float32).max):
        raise ValueError(f"{name} must be finite in float32, not {value}")
    return own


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
at_least_one = _range(1.0, inf, "finite and at least 1")
not_positive = _range(nextafter(-inf, 0), nextafter(0, 1), "finite and at most 0")


def limit(name: str, value: Any) -> float:
    """Infinity is allowed, to have a norm measured and nothing clipped."""
    real = number(name, value)
    if not real > 0:
        raise ValueError(f"{name} must be above 0, or None for no limit, not {real}")
    return real


def count(name: str, value: Any, least: int = 0) -> int:
    if type(value) is int and least <= value < 2**53:
        return value
    real = number(name, value)
    if not (least <= real < inf and real.is_integer()):
        raise ValueError(f"{name} must be a whole number, at least {least}, not {value}")
    return int(real)


def choice(name: str, value: Any, choices: Sequence[str | None]) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}")
    return value


def several(name: str, value: Any, checks: Sequence[Check]) -> tuple[Any, ...]:
    """A tuple with a check for each place."""
    if not isinstance(value, tuple | list) or len(value) != len(checks):
        raise TypeError(f"{name} must be a tuple of {len(checks)} numbers, not {value!r}")
    return tuple(check(f"{name}[{i}]", value[i]) for i, check in enumerate(checks))


def optional_non_negative(name: str, value: Any) -> float | None:
    return None if value is None else non_negative(name, value)


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")


def integers(name: str, values: Any) -> tuple[int, ...]:
    """One integer counts as a sequence of one."""
    try:
        are_several = type(values) in (tuple, list) or np.iterable(values)
        return tuple(map(operator.index, values if are_several else [values]))
    except TypeError:
        raise TypeError(f"{name} must be integers, not {values!r}") from None


def real_array(name: str, values: object) -> HostArray:
    array = np.asarray(values)
    if not is_real(array.dtype):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def saved_array(name: str, values: Any) -> HostArray:
    """A saved value as NumPy's. It may be a torch tensor: on a GPU, sparse, or of 16 bits."""
    if hasattr(values, "is_floating_point"):
        values = values.detach().cpu().to_dense()
        if values.is_floating_point() and values.element_size() == 2:
            values = values.float()
    return real_array(name, values)


def values_to_write(values: object, shape: Shape) -> HostArray:
    array = real_array("the values", values)
    if array.shape not in (shape, ()):
        raise ValueError(f"cannot write shape {array.shape} to an array of shape {shape}")
    return array
