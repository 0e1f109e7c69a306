"""`vkcompute tune`: times each choice's candidates on a device, and keeps the fastest."""

import sys
import time
from collections.abc import Callable
from math import inf
from statistics import median
from typing import Any

from .._array.compute import Compute, backend_behind
from .._base.errors import Error, OutOfMemoryError
from .._engine.vulkan import VulkanBackend
from .._kernels.tuning import Choice
from .candidates import WORKLOADS, using

_ROUNDS = 5  # in which the candidates take turns, so that all meet the same clock speeds
_WORTH_A_CHANGE = 1.03
_MOST_RESULTS = 4  # Only an optimizer's step has more, and that is never dropped.


def _seconds(gpu: Compute, work: Callable[[], object], budget: float) -> float:
    """Of one run. A static function leaves out Python's share, from its third call on."""
    work()
    work()
    gpu.synchronize()
    start, runs = time.perf_counter(), 0
    while not runs or time.perf_counter() - start < budget:
        for _ in range(burst := 1 + runs // 2):
            work()
        gpu.synchronize()
        runs += burst
    return (time.perf_counter() - start) / runs


def _race(
    gpu: Compute, choice: Choice[Any], names: list[str], budget: float, advance: Callable[[], Any]
) -> dict[str, float]:
    backend: Any = backend_behind(gpu)
    work = WORKLOADS[choice](gpu, 1 if backend.info.kind == "software" else 2)
    times: dict[str, list[float]] = {name: [] for name in names}

    def corners() -> list[Any]:
        """A recording drops the work that no result needs, and whole ones take time to copy."""
        return [x[(0,) * x.ndim] for x in work()[:_MOST_RESULTS]]

    for _ in range(_ROUNDS):
        for name in names:
            with using(backend, choice, name):
                times[name].append(_seconds(gpu, gpu.capture(corners, static=True), budget))
            advance()
    return {name: median(own) for name, own in times.items()}


def run(gpu: Compute, seconds: float) -> None:
    from tqdm import tqdm

    if not isinstance(backend := backend_behind(gpu), VulkanBackend):
        raise Error("tune chooses among a Vulkan device's kernels; choose a Vulkan device")
    if not 0 < seconds < inf:
        raise Error(f"--seconds must be a number above 0, not {seconds}")
    print(f"Tuning {gpu.name}. Other programs that use it meanwhile would spoil the times.")
    usable = {c: [name for name, ok in backend.usable(c).items() if ok] for c in WORKLOADS}
    races = {choice: names for choice, names in usable.items() if len(names) > 1}
    for choice in [choice for choice in usable if choice not in races]:
        print(f"{choice.name:25}{usable[choice][0]:28}the only candidate here")
    turns, winners = _ROUNDS * sum(map(len, races.values())), dict[str, str]()
    budget = seconds / turns
    with tqdm(total=turns, file=sys.stderr, leave=False, unit="turn") as bar:
        for choice, names in races.items():
            bar.set_description(choice.name)
            backend.retune(winners)  # Later choices build on the earlier ones.
            try:
                times = _race(gpu, choice, names, budget, bar.update)
            except OutOfMemoryError:
                bar.write(f"{choice.name:25}keeps its default, since its work does not fit")
                continue
            best = min(names, key=times.__getitem__)
            best = best if times[names[0]] > _WORTH_A_CHANGE * times[best] else names[0]
            gain = f"{times[names[0]] / times[best]:.2f} times as fast as the default"
            bar.write(f"{choice.name:25}{best:28}{'the default' if best == names[0] else gain}")
            winners = winners | {choice.name: best}
    backend.retune(winners)
    print(f"Saved in {backend.tuning.save()}. Delete that file to go back to the defaults.")
