"""Settings and their schedules as JSON data, and back."""

from collections.abc import Callable, Iterator
from functools import partial
from math import inf
from typing import Any

from .._plateau import ReduceOnPlateau
from .._schedule import FACTORIES, Schedule
from .._settings import Settings, is_listed, is_schedule
from .._timeline import Timeline

# The caller's own functions and iterators cannot be saved, only noted.
_OWN = "own"


def _is_own(value: Any) -> bool:
    return is_schedule(value) and not (isinstance(value, Schedule) or is_listed(value))


def _plateaus(value: Any) -> list[ReduceOnPlateau]:
    parts = value._parts() if isinstance(value, Schedule) else ()
    return [part for part in parts if isinstance(part, ReduceOnPlateau)]


class Encoder:
    """With a timeline it also notes how far schedules have come, as a checkpoint must."""

    def __init__(self, timeline: Timeline | None) -> None:
        self._timeline = timeline
        self._plateau_ids: dict[int, int] = {}
        self._lists: dict[int, list[Any]] = {}  # A long one may serve many groups.

    def settings(self, checked: Settings) -> Settings:
        return {
            name: [self._setting(name, half) for half in value]
            if name == "betas"
            else self._setting(name, value)
            for name, value in checked.items()
        }

    def _setting(self, name: str, value: Any) -> Any:
        try:
            return self._value(value)
        except _OwnScheduleError:
            if self._timeline is None:
                raise TypeError(
                    f"{name} has a function or iterator of your own, which is not JSON data; use "
                    "a list or optim.schedules"
                ) from None
        start = self._timeline.drawn(value).start if isinstance(value, Iterator) else 0
        positions = [plateau._position() for plateau in _plateaus(value)]
        return {"schedule": _OWN, "start": start, "positions": positions}

    def _value(self, value: Any) -> Any:
        if _is_own(value):
            raise _OwnScheduleError
        if is_listed(value):
            if id(value) not in self._lists:
                self._lists[id(value)] = [self._value(item) for item in value]
            return self._lists[id(value)]
        if value is None or type(value) in (bool, int, str):
            return value
        if not isinstance(value, Schedule):
            return "inf" if value == inf else float(value)
        data = {"schedule": value._name} | {k: self._value(v) for k, v in value._arguments.items()}
        if isinstance(value, ReduceOnPlateau):
            # Groups that share one must share it again, since the caller feeds it once.
            data["id"] = self._plateau_ids.setdefault(id(value), len(self._plateau_ids))
            if self._timeline is not None:
                data["position"] = value._position()
        return data


class _OwnScheduleError(Exception):
    pass


class Decoder:
    """Changes nothing. What must be done to the caller's own objects is left in `changes`."""

    def __init__(self, timeline: Timeline | None = None) -> None:
        self._timeline = timeline
        self._plateaus: dict[int, ReduceOnPlateau] = {}
        self._lists: dict[int, list[Any]] = {}
        self.changes: list[Callable[[], None]] = []

    def settings(self, data: Settings, current: Settings) -> Settings:
        settings = {}
        for name, value in data.items():
            if name == "betas" and is_listed(value) and len(value) == 2:
                halves = zip(value, current.get(name, (None, None)), strict=True)
                settings[name] = tuple(self._setting(name, half, now) for half, now in halves)
            else:
                settings[name] = self._setting(name, value, current.get(name))
        return settings

    def _setting(self, name: str, data: Any, current: Any) -> Any:
        if not (isinstance(data, dict) and data.get("schedule") == _OWN):
            return self._value(data, iter(_plateaus(current)))
        if self._timeline is None or not is_schedule(current):
            raise ValueError(
                f"{name} was a function or iterator, which cannot be saved; give this optimizer "
                "one like it, unused, before loading"
            )
        if isinstance(current, Iterator):
            drawn, start = self._timeline.drawn, int(data["start"])
            self.changes.append(lambda: setattr(drawn(current), "start", start))
        for plateau, position in zip(_plateaus(current), data["positions"], strict=True):
            self._resume(plateau, ReduceOnPlateau(**plateau._arguments), position)
        return current

    def _value(self, data: Any, in_use: Iterator[ReduceOnPlateau]) -> Any:
        if isinstance(data, list):
            if id(data) not in self._lists:
                self._lists[id(data)] = [self._value(item, in_use) for item in data]
            return self._lists[id(data)]
        if not isinstance(data, dict):
            return inf if isinstance(data, str) and data == "inf" else data
        arguments = dict(data)
        name, position = arguments.pop("schedule", None), arguments.pop("position", None)
        shared = arguments.pop("id", None)
        if name not in FACTORIES:
            raise ValueError(f"there is no schedule {name!r}; there are {sorted(FACTORIES)}")
        schedule = FACTORIES[name](**{k: self._value(v, in_use) for k, v in arguments.items()})
        if not isinstance(schedule, ReduceOnPlateau):
            return schedule
        # The caller holds the one in use, and goes on feeding that.
        plateau = next(in_use, None) or self._plateaus.get(shared) or schedule
        if shared is not None:
            if any(p is plateau and other != shared for other, p in self._plateaus.items()):
                raise ValueError("it has two plateau schedules where this optimizer shares one")
            self._plateaus[shared] = plateau
        if position is not None:
            self._resume(plateau, schedule, position)
        return plateau

    def _resume(self, plateau: ReduceOnPlateau, saved: ReduceOnPlateau, position: Any) -> None:
        saved._resume(**position)
        self.changes.append(partial(vars(plateau).update, vars(saved)))
