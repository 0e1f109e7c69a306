"""Reads a group's settings at every step, and checks only those that have changed."""

from collections.abc import Callable
from operator import is_
from typing import Any, cast

from .._base.checks import Check
from ._loss_scale import LossScale
from ._options import refuse_misspelt_keys
from ._settings import (
    Checks,
    Constants,
    Settings,
    checked,
    is_schedule,
    is_scheduled,
)
from ._timeline import Timeline

_UNSEEN = ...  # No setting is ever this, and a copy of it is itself.


def _may_change_in_place(name: str, given: Any) -> bool:
    if name == "betas":
        return type(given) is not tuple or any(_may_change_in_place("", half) for half in given)
    return not (
        given is None or isinstance(given, int | float | str | Constants) or is_schedule(given)
    )


class GroupReader:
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

    def checked(self, group: Settings) -> Settings:
        """The settings in their plain form. One that the group lacks has its default."""
        refuse_misspelt_keys(group, self._keys)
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
        """The numbers of the next step, the rate scaled. `values` has schedules already asked."""
        settings = self.checked(group)

        def number(name: str, label: str, value: Any) -> float:
            if type(value) is float:
                return value
            if id(value) not in values:
                values[id(value)] = timeline.value(label, value)
            check = cast(Check, self._checks[name])
            real: float = check(f"{label} at step {timeline.steps_taken}", values[id(value)])
            return real

        if self._scheduled:
            settings = settings.copy()
            for name in self._scheduled:
                value = settings[name]
                if name == "betas":
                    settings[name] = tuple(number(name, f"betas[{i}]", value[i]) for i in (0, 1))
                else:
                    settings[name] = number(name, name, value)
        if settings["lr_scale"] != 1:
            settings = settings | {"lr": settings["lr"] * settings["lr_scale"]}
        return settings
