"""`vkcompute bench`: steps on arrays that stay on the device, against its streaming bandwidth."""

import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Any

import numpy as np

from .._array.array import tensor_of
from .._array.compute import Compute, backend_behind
from .._base.errors import OutOfMemoryError
from ..optim import SGD, Adam, AdamW

_BLOCK = [768, 768, 768 * 2304, 2304, 768 * 768, 768, 768, 768, 768 * 3072, 3072, 3072 * 768, 768]
GPT2_SMALL = [50257 * 768, 1024 * 768, *_BLOCK * 12, 768, 768]
RECIPE: dict[str, Any] = dict(max_grad_norm=1.0, ema_decay=0.999, clear_grad=True)

# Each optimizer, its options, and the bytes that it reads and writes for one element.
_STEPS: dict[str, tuple[Any, dict[str, Any], int]] = {
    "SGD": (SGD, {}, 12),
    "Adam": (Adam, {}, 28),
    "clip + AdamW + average + clear": (AdamW, RECIPE, 44),
}
_WARM_UP = 2
_MOST_STEPS = 200
_ENOUGH_SECONDS = 0.5


def _median_seconds(
    compute: Compute, action: Callable[[], object], before: Callable[[], None] = lambda: None
) -> float:
    times: list[float] = []
    while len(times) < _WARM_UP + 3 or (
        len(times) < _MOST_STEPS and sum(times[_WARM_UP:]) < _ENOUGH_SECONDS
    ):
        before()
        compute.synchronize()
        start = time.perf_counter()
        action()
        compute.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[_WARM_UP:])


def _step_seconds(compute: Compute, step: str, sizes: Sequence[int]) -> float:
    cls, options, _ = _STEPS[step]
    noise = np.random.default_rng(0).standard_normal(max(sizes), np.float32)
    weights = [compute.array(noise[:n]) for n in sizes]
    gradients = [compute.array(noise[-n:]) for n in sizes]
    optimizer = cls(weights, **options)

    def refill() -> None:
        for gradient in gradients if options.get("clear_grad") else ():
            gradient.write(noise[-gradient.size :])

    return _median_seconds(compute, lambda: optimizer.step(gradients=gradients), refill)


def _bandwidths(compute: Compute, n: int) -> tuple[float, float]:
    """That of a copy, and the better of that and w −= lr·g, since a copy may use only one core."""
    source, target = (tensor_of(compute.array(np.ones(n, np.float32))) for _ in range(2))
    copy = _median_seconds(compute, lambda: backend_behind(compute).copy(source, target))
    copying = 8 * n / copy
    stepping = _STEPS["SGD"][2] * n / _step_seconds(compute, "SGD", [n])
    return copying, max(copying, stepping)


def _workloads(largest: int) -> Iterator[tuple[str, str, Sequence[int]]]:
    named = {"2^24": [2**24], "1,000 x 256": [256] * 1000, "GPT-2 small": GPT2_SMALL}
    for name, sizes in named.items():
        if sum(sizes) <= 2**largest:
            yield from ((step, name, sizes) for step in _STEPS if step != "SGD")
    yield from (("Adam", f"2^{n}", [2**n]) for n in range(10, largest + 1) if n != 24)


def report(compute: Compute, largest: int, show: Callable[[str], None] | None) -> dict[str, Any]:
    """`show` gets the table, line by line, as it is measured."""
    show = show or (lambda line: None)
    copying, bandwidth = _bandwidths(compute, 2 ** min(largest, 25))
    show(f"{compute.name} ({compute.device}) streams {bandwidth / 1e9:.1f} GB/s.")
    show(f"A plain copy reaches {copying / 1e9:.1f} GB/s. Shares are of the first figure.")
    show("Times are medians, and include the wait. The arrays stay on the device.\n")
    show(f"{'step':32}{'tensors':14}{'ms':>10}{'GB/s':>9}{'share':>8}")
    results = []
    for step, name, sizes in _workloads(largest):
        try:
            seconds = _step_seconds(compute, step, sizes)
        except OutOfMemoryError:
            show(f"{step:32}{name:14}  does not fit")
            continue
        rate = _STEPS[step][2] * sum(sizes) / seconds
        show(f"{step:32}{name:14}{seconds * 1e3:10.3f}{rate / 1e9:9.2f}{rate / bandwidth:8.0%}")
        results.append(
            dict(
                step=step,
                tensors=name,
                seconds=seconds,
                gb_per_s=rate / 1e9,
                share=rate / bandwidth,
            )
        )
    return dict(
        device=compute.name,
        streaming_gb_per_s=bandwidth / 1e9,
        copy_gb_per_s=copying / 1e9,
        transfers=False,
        results=results,
    )
