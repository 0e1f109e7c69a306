"""The settings of a parameter group: their names, their checks, and their numbers at each step."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import is_
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np

from .._array.compute import Compute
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
from .._base.device_info import DeviceInfo
from ._schedule import FACTORIES, LossScale, Schedule
from ._timeline import Timeline

Settings = dict[str, Any]

# A number, or a schedule of numbers.
Real = float | Callable[[int], float] | Sequence[float] | Iterator[float]
Betas = tuple[Real, Real] | list[Real]
Device = str | DeviceInfo | Compute
NOT_FOR_GROUPS = ("device", "use_gpu")
_UNSEEN = ...  # No setting is ever this, and a copy of it is itself.


class Options(TypedDict, total=False):
    """The keyword options of every optimizer."""

    device: Device | None
    use_gpu: bool
    maximize: bool
    clear_grad: bool
    max_grad_norm: Real | None
    max_tensor_grad_norm: Real | None
    max_grad_value: Real | None
    grad_scale: Real | None
    skip_nonfinite: bool
    ema_decay: Real | None
    ema_warmup: bool
    lr_scale: Real
    state_dtype: str
    stochastic_rounding: bool
    seed: int


class Plain(NamedTuple):
    """The check of a setting that takes no schedule."""

    check: Check


class Constants(tuple[Any, ...]):
    """A setting's several numbers, as opposed to a list that is a schedule."""


def settings_in(arguments: Settings) -> Settings:
    """A constructor's own settings, from its `locals()`."""
    return {
        k: v for k, v in arguments.items() if k not in ("self", "params", "options", "__class__")
    }


def plain(settings: Settings) -> Settings:
    """For callers, who may pickle them: with ordinary tuples."""
    return {k: tuple(v) if isinstance(v, Constants) else v for k, v in settings.items()}


def constants(*checks: Check) -> Plain:
    return Plain(lambda name, value: Constants(several(name, value, checks)))


def _state_dtype(name: str, value: Any) -> Any:
    """NumPy's and torch's types count as their names."""
    spelt = getattr(value, "__name__", str(value)).removeprefix("torch.")
    return choice(name, spelt, ("float32", "bfloat16", "int8"))


FLAG = Plain(flag)
Checks = Mapping[str, Check | Plain]

CHECKS: Checks = {
    **dict.fromkeys(("lr", "lr_scale", "eps", "weight_decay", "momentum"), non_negative),
    **dict.fromkeys(("max_grad_norm", "max_tensor_grad_norm", "max_grad_value"), limit),
    **dict.fromkeys(("maximize", "clear_grad", "skip_nonfinite", "ema_warmup"), FLAG),
    **dict.fromkeys(("stochastic_rounding", "decoupled_weight_decay", "nesterov"), FLAG),
    "betas": below_one,
    "grad_scale": positive,
    "ema_decay": up_to_one,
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


# What other libraries call them.
_SYNONYMS = {
    "learning_rate": "lr",
    "epsilon": "eps",
    "beta1": "betas",
    "beta2": "betas",
    "wd": "weight_decay",
    "max_norm": "max_grad_norm",
    "max_gradient_norm": "max_grad_norm",
}


@lru_cache(maxsize=256)
def _intended(key: str, known: tuple[str, ...]) -> str | None:
    """The known name that `key` is probably a slip for."""
    from difflib import get_close_matches

    plain = key.lower().replace("-", "_")
    if _SYNONYMS.get(plain) in known:
        return _SYNONYMS[plain]
    # A name that is longer by a word, like a scheduler's max_momentum, is another name.
    near = [name for name in known if abs(len(name) - len(plain)) <= 2]
    shuffled = (name for name in near if sorted(name) == sorted(plain))
    return next(shuffled, None) or next(iter(get_close_matches(plain, near, 1, 0.8)), None)


def refuse_unknown_options(owner: str, options: Collection[str], known: tuple[str, ...]) -> None:
    for key in options:
        if key not in known:
            guess = _intended(key, known)
            hint = f"; did you mean {guess!r}?" if guess else ""
            raise TypeError(f"{owner} has no option {key!r}{hint}")


def why_refused(key: object, known: tuple[str, ...]) -> str | None:
    """Of a key in a group. Other extra keys than these are the caller's own, and are kept."""
    if key in NOT_FOR_GROUPS:
        return f"{key} belongs to the optimizer, not to a parameter group"
    if isinstance(key, str) and key not in known and (guess := _intended(key, known)):
        return f"a parameter group has the key {key!r}; did you mean {guess!r}?"
    return None


def _may_change_in_place(name: str, given: Any) -> bool:
    if name == "betas":
        return type(given) is not tuple or any(_may_change_in_place("", half) for half in given)
    return not (
        given is None or isinstance(given, int | float | str | Constants) or is_schedule(given)
    )


class GroupReader:
    """Reads a group's settings at every step, and checks only those that have changed."""

    def __init__(
        self, defaults: Settings, checks: Checks, check_together: Callable[[Settings], None]
    ) -> None:
        self._defaults = defaults
        self._checks = checks
        self._keys = ("params", "param_names", *defaults)
        self._check_together = check_together
        self._given: list[Any] = [_UNSEEN] * len(defaults)
        self._checked: Settings = {}
        self._scheduled: list[str] = []
        self._contents: list[Any] = []  # the group's keys and values, if they cannot change unseen

    def checked(self, group: Settings) -> Settings:
        """The settings in their plain form. One that the group lacks has its default."""
        self._contents = []
        for key in group.keys() - self._keys:
            if refusal := why_refused(key, self._keys):
                raise ValueError(refusal)
        given = [*map(group.get, self._defaults, self._defaults.values())]
        if not all(map(is_, given, self._given)):
            settings = {
                name: self._checked[name]
                if value is seen
                else checked(name, value, self._checks[name])
                for name, value, seen in zip(self._defaults, given, self._given, strict=True)
            }
            self._check_together(settings)
            if isinstance(settings["grad_scale"], LossScale) and not settings["skip_nonfinite"]:
                raise ValueError("a LossScale needs skip_nonfinite=True, to learn of overflows")
            self._checked = settings
            self._scheduled = [
                name for name, value in settings.items() if is_scheduled(name, value)
            ]
            self._given = [
                _UNSEEN if _may_change_in_place(name, value) else value
                for name, value in zip(settings, given, strict=True)
            ]
        return self._checked

    def current(self, group: Settings, timeline: Timeline, values: dict[int, Any]) -> Settings:
        """The numbers of the next step. `values` has those of the schedules already asked."""
        contents = [*group, *group.values()]
        if len(contents) != len(self._contents) or not all(map(is_, contents, self._contents)):
            self.checked(group)
            is_complete = group.keys() >= self._defaults.keys()
            if is_complete and not any(value is _UNSEEN for value in self._given):
                self._contents = contents
        if not self._scheduled:
            return self._checked

        def number(name: str, label: str, value: Any) -> float:
            if type(value) is float:
                return value
            if id(value) not in values:
                values[id(value)] = timeline.value(label, value)
            check = cast(Check, self._checks[name])
            real: float = check(f"{label} at step {timeline.steps_taken}", values[id(value)])
            return real

        settings = self._checked.copy()
        for name in self._scheduled:
            value = settings[name]
            if name == "betas":
                settings[name] = tuple(number(name, f"betas[{i}]", value[i]) for i in (0, 1))
            else:
                settings[name] = number(name, name, value)
        return settings
