"""The settings of a parameter group, and the check of each by name."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base.checks import (
    Check,
    below_one,
    choice,
    count,
    flag,
    limit,
    non_negative,
    positive,
    several,
    up_to_one,
)
from ..learning._packed import STATE_DTYPES
from ._schedule import FACTORIES, Schedule

Settings = dict[str, Any]

# A number, or a schedule of numbers.
Real = float | Callable[[int], float] | Sequence[float] | Iterator[float]
Betas = tuple[Real, Real] | list[Real]


class Plain(NamedTuple):
    """The check of a setting that takes no schedule."""

    check: Check


class Constants(tuple[Any, ...]):
    """A setting's several numbers, as opposed to a list that is a schedule."""


def plain(settings: Settings) -> Settings:
    """For callers, who may pickle them: with ordinary tuples."""
    return {k: tuple(v) if isinstance(v, Constants) else v for k, v in settings.items()}


def constants(*checks: Check) -> Plain:
    return Plain(lambda name, value: Constants(several(name, value, checks)))


def _state_dtype(name: str, value: Any) -> Any:
    """NumPy's and torch's types count as their names."""
    spelt = getattr(value, "__name__", str(value)).removeprefix("torch.")
    return choice(name, spelt, STATE_DTYPES)


FLAG = Plain(flag)
Checks = Mapping[str, Check | Plain]

CHECKS: Checks = {
    "lr": non_negative,
    "lr_scale": non_negative,
    "lr_decay": non_negative,
    "eps": non_negative,
    "weight_decay": non_negative,
    "momentum": non_negative,
    "momentum_decay": non_negative,
    "initial_accumulator_value": non_negative,
    "dampening": up_to_one,
    "alpha": up_to_one,
    "rho": up_to_one,
    "beta": below_one,
    "betas": below_one,
    "max_grad_norm": limit,
    "max_tensor_grad_norm": limit,
    "max_grad_value": limit,
    "grad_scale": positive,
    "ema_decay": up_to_one,
    "amsgrad": FLAG,
    "centered": FLAG,
    "decoupled_weight_decay": FLAG,
    "nesterov": FLAG,
    "maximize": FLAG,
    "clear_grad": FLAG,
    "skip_nonfinite": FLAG,
    "ema_warmup": FLAG,
    "stochastic_rounding": FLAG,
    "state_dtype": Plain(_state_dtype),
    "seed": Plain(count),
}


# Settings that every optimizer has, with their defaults. None switches one off.
COMMON: Settings = {
    "maximize": False,
    "clear_grad": False,
    "max_grad_norm": None,
    "max_tensor_grad_norm": None,
    "max_grad_value": None,
    "grad_scale": None,
    "skip_nonfinite": False,
    "ema_decay": None,
    "ema_warmup": False,
    "lr_scale": 1.0,
    "state_dtype": "float32",
    "stochastic_rounding": True,
    "seed": 0,
}


def is_listed(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | Constants)


def is_schedule(value: Any) -> bool:
    return callable(value) or isinstance(value, Iterator) or is_listed(value)


def is_scheduled(name: str, checked_value: Any) -> bool:
    halves = checked_value if name == "betas" else [checked_value]
    return any(map(is_schedule, halves))


def _real(label: str, value: Any, check: Callable[[str, Any], float]) -> Any:
    """A schedule is checked as far as that runs none of the caller's code and uses nothing up."""
    if type(value) is float or not is_schedule(value):
        return check(label, value)
    if isinstance(value, Schedule):
        for landmark in value._landmarks():
            check(label, landmark)
    elif any(value is factory for factory in FACTORIES.values()):
        raise TypeError(f"{label} got {value.__name__} itself; call it with its arguments")
    elif is_listed(value):
        if not len(value):
            raise ValueError(f"the schedule for {label} is empty")
        for item in value:
            check(label, item)
    return value


def checked(name: str, value: Any, check: Check | Plain) -> Any:
    """The value in its plain form. A schedule stays the object that it is."""
    if isinstance(check, Plain):
        return check.check(name, value)
    if name == "betas":
        if not is_listed(value) or len(value) != 2:
            raise TypeError(f"betas must be a pair, not {value!r}")
        return tuple(_real(f"betas[{i}]", value[i], check) for i in (0, 1))
    if value is None and COMMON.get(name, 0) is None:
        return None
    return _real(name, value, check)


def refuse_disagreement(skip_nonfinite: Iterable[bool]) -> None:
    if len(set(skip_nonfinite)) > 1:
        raise ValueError("skip_nonfinite must be the same in all groups; a step is skipped whole")
