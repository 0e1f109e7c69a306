"""Settings and their schedules as JSON data, and back."""

from collections.abc import Callable, Iterator
from functools import partial
from math import inf
from typing import Any

from .._schedule import FACTORIES, Schedule, Stateful
from .._settings import Constants, Settings, is_listed, is_schedule
from .._timeline import Timeline

# The caller's own functions and iterators cannot be saved, only noted.
_OWN = "own"


def _is_own(value: Any) -> bool:
    return is_schedule(value) and not (isinstance(value, Schedule) or is_listed(value))


def _statefuls(value: Any) -> list[Stateful]:
    parts = value._parts() if isinstance(value, Schedule) else ()
    return [part for part in parts if isinstance(part, Stateful)]


class Encoder:
    """With a timeline it also notes how far schedules have come, as a checkpoint must."""

    def __init__(self, timeline: Timeline | None) -> None:
        self._timeline = timeline
        self._stateful_ids: dict[int, int] = {}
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
        positions = [stateful._position() for stateful in _statefuls(value)]
        return {"schedule": _OWN, "start": start, "positions": positions}

    def _value(self, value: Any) -> Any:
        if _is_own(value):
            raise _OwnScheduleError
        if isinstance(value, Constants):
            return {"constants": list(value)}
        if is_listed(value):
            if id(value) not in self._lists:
                self._lists[id(value)] = [self._value(item) for item in value]
            return self._lists[id(value)]
        if value is None or type(value) in (bool, int, str):
            return value
        if not isinstance(value, Schedule):
            return "inf" if value == inf else float(value)
        data = {"schedule": value._name} | {k: self._value(v) for k, v in value._arguments.items()}
        if isinstance(value, Stateful):
            # Groups that share one must share it again, since the caller feeds it once.
            data["id"] = self._stateful_ids.setdefault(id(value), len(self._stateful_ids))
            if self._timeline is not None:
                data["position"] = value._position()
        return data


class _OwnScheduleError(Exception):
    pass


class Decoder:
    """Changes nothing. What must be done to the caller's own objects is left in `changes`."""

    def __init__(self, timeline: Timeline | None = None) -> None:
        self._timeline = timeline
        self._statefuls: dict[int, Stateful] = {}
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
            return self._value(data, iter(_statefuls(current)))
        if self._timeline is None or not is_schedule(current):
            raise ValueError(
                f"{name} was a function or iterator, which cannot be saved; give this optimizer "
                "one like it, unused, before loading"
            )
        if isinstance(current, Iterator):
            drawn = self._timeline.drawn
            start = None if data["start"] is None else int(data["start"])
            self.changes.append(lambda: setattr(drawn(current), "start", start))
        for stateful, position in zip(_statefuls(current), data["positions"], strict=True):
            self._resume(stateful, FACTORIES[stateful._name](**stateful._arguments), position)
        return current

    def _value(self, data: Any, in_use: Iterator[Stateful]) -> Any:
        if isinstance(data, list):
            if id(data) not in self._lists:
                self._lists[id(data)] = [self._value(item, in_use) for item in data]
            return self._lists[id(data)]
        if not isinstance(data, dict):
            return inf if isinstance(data, str) and data == "inf" else data
        if "constants" in data:
            return tuple(data["constants"])
        arguments = dict(data)
        name, position = arguments.pop("schedule", None), arguments.pop("position", None)
        shared = arguments.pop("id", None)
        if not isinstance(name, str) or name not in FACTORIES:
            raise ValueError(f"there is no schedule {name!r}; there are {sorted(FACTORIES)}")
        schedule = FACTORIES[name](**{k: self._value(v, in_use) for k, v in arguments.items()})
        if not isinstance(schedule, Stateful):
            return schedule
        # The caller holds the one in use, and goes on feeding that.
        stateful = next(in_use, None)
        if stateful is None or type(stateful) is not type(schedule):
            stateful = self._statefuls.get(shared) or schedule
        if shared is not None:
            if any(p is stateful and other != shared for other, p in self._statefuls.items()):
                raise ValueError("it has two plateau schedules where this optimizer shares one")
            self._statefuls[shared] = stateful
        if position is not None:
            self._resume(stateful, schedule, position)
        return stateful

    def _resume(self, stateful: Stateful, saved: Any, position: Any) -> None:
        saved._resume(**position)
        self.changes.append(partial(setattr, stateful, "_arguments", saved._arguments))
        self.changes.append(partial(stateful._resume, **position))
