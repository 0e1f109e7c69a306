"""Keeps submits short. Windows and amdgpu reset a GPU that is busy with one for 2 seconds.

Each command has a cost: its time on hardware slower than any in use. From the times of finished
submits, `Speeds` learns how many times faster this device does each kind of work.
"""

import json
from collections.abc import Hashable, Sequence
from math import inf, prod
from typing import NamedTuple

from .description import Description, MemoryType
from .shaders.reflection import Shader

_SUBMIT_SECONDS = 0.5
_SUBMIT_SECONDS_ON_MACOS = 0.1  # It ends work that keeps the display waiting.
_VIDEO_MEMORY_RATE = 16e9
_SHARED_MEMORY_RATE = 8e9
_BUS_RATE = 3e9  # PCIe 3.0 with four lanes
SECONDS_PER_FLOP = 1 / 50e9
_COMMAND_SECONDS = 1e-5  # for a launch and a barrier, which no device does much faster
_USER_DISPATCHES_IN_A_SUBMIT = 200
_USER_INVOCATIONS_IN_A_SUBMIT = 2**15
_MOST_SPEEDUP_OF_LOOPS = 32

# Smaller changes are taken for noise, so that a steady loop is not recorded again and again.
_FASTER, _SLOWER = 1.25, 1.5
_LEAST_SPEEDUP = 1 / 64
_MOST_KINDS = 4096
# Raise this when a kernel or its cost changes, to discard what was learnt about the old one.
_COSTS_VERSION = b"3"


class Cost(NamedTuple):
    """`kind` is a str for built-in work, whose speed is remembered on disk."""

    kind: Hashable
    seconds: float
    least_seconds: float = _COMMAND_SECONDS  # however fast the device is


# The seconds that some commands cost, summed by kind.
Work = dict[Hashable, float]


def is_across_the_bus(description: Description, type_: MemoryType) -> bool:
    return type_.heap not in description.own_heaps | description.small_heaps


def seconds_per_byte(description: Description, across_the_bus: bool) -> float:
    if description.info.kind == "software" or across_the_bus:
        return 1 / _BUS_RATE
    return 1 / (_SHARED_MEMORY_RATE if description.shares_memory else _VIDEO_MEMORY_RATE)


def cost_of(kind: str, seconds: float, across_the_bus: bool, groups: float = inf) -> Cost:
    """A fast device has more cores, not faster ones, so few workgroups gain little from it.

    Work across the bus is not taken to gain at all: its speed depends on which operands lie there.
    """
    least = seconds if across_the_bus else seconds / groups
    return Cost(
        f"{kind}, across the bus" if across_the_bus else kind, seconds, max(_COMMAND_SECONDS, least)
    )


def cost_of_user_kernel(
    shader: Shader, workload: Hashable, groups: Sequence[int], traffic_seconds: float
) -> Cost:
    """Its work is unknown, so only small dispatches share a submit until this call was timed."""
    least = _SUBMIT_SECONDS / _USER_DISPATCHES_IN_A_SUBMIT
    size = min(1, prod(groups) * prod(shader.local_size) / _USER_INVOCATIONS_IN_A_SUBMIT)
    seconds = least + _SUBMIT_SECONDS * size + traffic_seconds
    if shader.has_loops:
        # The data may decide how long they run, and a uniform buffer often does.
        has_uniforms = any(buffer.uniform for buffer in shader.buffers)
        least = seconds if has_uniforms else max(least, seconds / _MOST_SPEEDUP_OF_LOOPS)
    return Cost(hash((workload, *groups, traffic_seconds)), seconds, least)


class Speeds:
    """What one device has shown. A kind of work that it has not yet done gets the full cost."""

    def __init__(self, description: Description) -> None:
        self.submit_seconds = (
            _SUBMIT_SECONDS_ON_MACOS if description.is_moltenvk else _SUBMIT_SECONDS
        )
        if description.info.kind == "software":  # It has no watchdog.
            self.submit_seconds = inf
        self._entry = description.cache_entry("speeds", _COSTS_VERSION)
        self._saved: Work = json.loads(self._entry.load() or "{}")
        self._speedups = dict(self._saved)
        self.version = 0  # It changes whenever an estimate may have.

    def estimate(self, cost: Cost) -> float:
        return max(cost.seconds / self._speedups.get(cost.kind, 1.0), cost.least_seconds)

    def estimate_sum(self, work: Work) -> float:
        total = 0.0
        for kind, seconds in work.items():
            total += seconds / self._speedups.get(kind, 1.0)
        return total

    def learn(self, work: Work, expected: float, at_least: float, at_most: float) -> None:
        """Take the bounds on a submit's time that the host's clock gave.

        No kind of work in it took longer than the whole, so each speedup is a proven one.
        """
        speedups = self._speedups
        if at_least > _SLOWER * expected:
            # The submits before it may have taught the same lesson since it was sent.
            share = min(1, max(expected, self.estimate_sum(work)) / at_least)
            for kind in work:
                # Built-in work that seems slower than this has been waiting for another program.
                least = _LEAST_SPEEDUP if isinstance(kind, str) else 0.0
                speedups[kind] = max(least, speedups.get(kind, 1.0) * share)
            self.version += 1
        for kind, seconds in work.items():
            if seconds > _FASTER * speedups.get(kind, 1.0) * at_most > 0:
                speedups[kind] = seconds / at_most
                self.version += 1
        if len(speedups) > _MOST_KINDS:
            self._speedups = self._built_in()
            self.version += 1

    def _built_in(self) -> Work:
        return {kind: value for kind, value in self._speedups.items() if isinstance(kind, str)}

    def save(self) -> None:
        if self.submit_seconds < inf and (learnt := self._built_in()) != self._saved:
            self._entry.store(json.dumps(learnt).encode())
            self._saved = learnt

    def forget(self) -> None:
        """Drops what it has learnt once the device is lost, as a long submit may be the cause."""
        self._speedups = {}
        self.save()
