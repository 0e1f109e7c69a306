"""Which of its candidates a kernel uses on this device: the default, or what tuning has found.

A candidate that needs an optional feature is first compared with the CPU, once for each driver.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from .._base.dtypes import HostArray, widened
from .._base.errors import ShaderError, warn_once

if TYPE_CHECKING:
    from .._vulkan.description import Description

_Settings = TypeVar("_Settings")


class Trial(NamedTuple):
    """An operation, its inputs and the outputs that it must give. Arrays may be transposed."""

    op: Any  # It needs no form for the CPU.
    inputs: Sequence[Any]
    expected: Sequence[HostArray]
    tolerance: float = 1e-4  # of an output's largest value


class Candidate(Generic[_Settings]):
    def __init__(
        self, settings: _Settings, trials: Callable[[Any], Iterable[Trial]] | None = None
    ) -> None:
        """One that needs an optional feature has `trials`, made from its choice's `op`."""
        self.settings, self.trials = settings, trials


class Choice(Generic[_Settings]):
    def __init__(
        self,
        name: str,
        candidates: Callable[[Description], dict[str, Candidate[_Settings]]],
        op: Any = None,
    ) -> None:
        """`candidates` gives those that a device can run, by name, the default first.

        At least one needs no optional feature. `op` is what the trials of the others vary.
        """
        self.name, self.candidates, self.op = name, candidates, op


def _shaders_version() -> bytes:
    from .._vulkan.shaders import SHIPPED_DIRECTORY

    digest = hashlib.sha256()
    for path in sorted(SHIPPED_DIRECTORY.glob("*.spv")):
        digest.update(path.read_bytes())
    return digest.digest()


class Tuning:
    def __init__(self, description: Description, run: Callable[[Trial], list[HostArray]]) -> None:
        self._description, self._run = description, run
        self._candidates: dict[str, dict[str, Candidate[Any]]] = {}
        self._on_trial: list[Candidate[Any]] = []

    @cached_property
    def _version(self) -> bytes:
        return _shaders_version() + repr(self._description.info.features).encode()

    @cached_property
    def winners(self) -> dict[str, str]:
        """The name of a candidate, by that of its choice."""
        entry = self._description.cache_entry("tuning", self._version)
        if (saved := entry.load()) is None and entry.path.exists():
            warn_once(
                f"{entry.path} is damaged, or is for another version of vkcompute or of the "
                "driver, so it is ignored. `vkcompute tune` makes a new one."
            )
        return dict(json.loads(saved or "{}"))

    def save(self) -> Any:
        """Returns the path."""
        entry = self._description.cache_entry("tuning", self._version)
        entry.store(json.dumps(self.winners, indent=2).encode())
        return entry.path

    def candidates(self, choice: Choice[_Settings]) -> dict[str, Candidate[_Settings]]:
        if choice.name not in self._candidates:
            self._candidates[choice.name] = choice.candidates(self._description)
        return self._candidates[choice.name]

    def choose(self, choice: Choice[_Settings]) -> _Settings:
        """The settings of the best one that is right. If any has trials, call under the lock."""
        candidates = self.candidates(choice)
        for candidate in candidates.values():
            if candidate in self._on_trial:
                return candidate.settings
        names = sorted(candidates, key=lambda name: name != self.winners.get(choice.name))
        return candidates[next(name for name in names if self.is_right(choice, name))].settings

    @cached_property
    def _verdicts(self) -> dict[str, bool]:
        return dict(
            json.loads(self._description.cache_entry("checked", self._version).load() or "{}")
        )

    def is_right(self, choice: Choice[Any], name: str) -> bool:
        """Whether it passes its trials, now or on an earlier day. Call under the lock."""
        candidate, key = self.candidates(choice)[name], f"{choice.name}: {name}"
        if candidate.trials is None:
            return True
        if key not in self._verdicts:
            self._on_trial.append(candidate)
            try:
                self._verdicts[key] = all(map(self._passes, candidate.trials(choice.op)))
            except ShaderError as error:
                warn_once(str(error))
                self._verdicts[key] = False
            finally:
                self._on_trial.pop()
            self._description.cache_entry("checked", self._version).store(
                json.dumps(self._verdicts).encode()
            )
        if not self._verdicts[key]:
            info = self._description.info
            warn_once(
                f'The kernel "{key}" gives wrong results, or none, on {info.name} with driver '
                f"{info.driver}, so another is used. Please report this, with the output of "
                "`vkcompute selftest`."
            )
        return self._verdicts[key]

    def _passes(self, trial: Trial) -> bool:
        pairs = zip(self._run(trial), trial.expected, strict=True)
        return all(
            np.abs(widened(actual) - widened(wanted)).max()
            <= trial.tolerance * np.abs(widened(wanted)).max()
            for actual, wanted in pairs
        )
