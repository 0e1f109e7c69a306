"""Ready-made schedules. Each is a function of t, the number of steps already taken.

Unlike functions of your own, these are saved in checkpoints and configs. One with a fixed length
holds its last value afterwards.
"""

from collections.abc import Sequence
from math import cos, pi, pow, sqrt

from ._schedule import (
    Count,
    Fraction,
    LossScale,
    Period,
    Positive,
    ReduceOnPlateau,
    Schedule,
    Stage,
    ready_made,
    stage_at,
)

__all__ = [
    "LossScale",
    "ReduceOnPlateau",
    "Schedule",
    "constant",
    "cosine",
    "cosine_restarts",
    "exponential",
    "join",
    "linear",
    "noam",
    "one_cycle",
    "one_cycle_beta",
    "step",
    "warmup",
    "warmup_stable_decay",
]


def _line(start: float, end: float, t: float, length: float) -> float:
    return end if t >= length else start + (end - start) * t / length


def _half_cosine(start: float, end: float, t: float, length: float) -> float:
    return end if t >= length else start + (end - start) * (1 - cos(pi * t / length)) / 2


def _there_and_back(t: int, steps: int, rise: float, values: tuple[float, float, float]) -> float:
    turn = rise * steps - 1
    if t <= turn:
        return _half_cosine(values[0], values[1], t, turn)
    return _half_cosine(values[1], values[2], t - turn, steps - 1 - turn)


@ready_made
def constant(t: int, /, value: float) -> float:
    """Always `value`."""
    return value


@ready_made
def linear(t: int, /, start: float, end: float, steps: Count) -> float:
    """A straight line from `start` to `end`."""
    return _line(start, end, t, steps)


@ready_made
def warmup(t: int, /, then: Stage, steps: Count, start: float = 0.0) -> float:
    """A straight line from `start` up to `then`: a number, or a schedule that begins there."""
    return _line(start, stage_at(then, 0), t, steps) if t < steps else stage_at(then, t - steps)


@ready_made
def cosine(t: int, /, start: float, steps: Count, end: float = 0.0) -> float:
    """Half a cosine wave from `start` to `end` (Loshchilov and Hutter, 2017)."""
    return _half_cosine(start, end, t, steps)


@ready_made
def cosine_restarts(
    t: int, /, start: float, period: Period, end: float = 0.0, growth: Period = 1
) -> float:
    """`cosine` over and over, each period `growth` times as long as the last."""
    while growth > 1 and t >= period:
        t, period = t - period, period * growth
    return _half_cosine(start, end, t % period, period)


@ready_made
def step(t: int, /, start: float, every: Period, factor: Positive = 0.1) -> float:
    """start · factor^⌊t / every⌋."""
    return start * factor ** (t // every)


@ready_made
def exponential(t: int, /, start: float, factor: Positive) -> float:
    """start · factorᵗ."""
    return start * factor**t


@ready_made
def one_cycle(
    t: int,
    /,
    peak: float,
    steps: Period,
    rise: Fraction = 0.3,
    div_factor: Positive = 25.0,
    final_div_factor: Positive = 1e4,
) -> float:
    """The rate of the one-cycle policy (Smith and Topin, 2017).

    It climbs from peak / div_factor for the share `rise` of the steps, then falls to that first
    value / final_div_factor.
    """
    first = peak / div_factor
    return _there_and_back(t, steps, rise, (first, peak, first / final_div_factor))


@ready_made
def one_cycle_beta(
    t: int, /, steps: Period, low: float = 0.85, high: float = 0.95, rise: Fraction = 0.3
) -> float:
    """The momentum, or first beta, that goes with `one_cycle`: low while the rate is high."""
    return _there_and_back(t, steps, rise, (high, low, high))


@ready_made
def warmup_stable_decay(
    t: int,
    /,
    peak: float,
    warmup_steps: Count,
    stable_steps: Count,
    decay_steps: Count,
    end: float = 0.0,
) -> float:
    """Straight lines from 0 up to `peak`, along it, and down to `end`."""
    if t < warmup_steps + stable_steps:
        return _line(0.0, peak, t, warmup_steps)
    return _line(peak, end, t - warmup_steps - stable_steps, decay_steps)


@ready_made
def noam(t: int, /, model_dim: Period, warmup_steps: Count = 4000, scale: float = 1.0) -> float:
    """scale · model_dim^−½ · min(n^−½, n · warmup_steps^−1½), n = t + 1 (Vaswani et al., 2017)."""
    n = t + 1
    return (
        scale / sqrt(model_dim) * (n * pow(warmup_steps, -1.5) if n < warmup_steps else 1 / sqrt(n))
    )


@ready_made
def join(t: int, /, stages: Sequence[Stage], boundaries: Sequence[Count]) -> float:
    """One stage after another. Each takes over at its boundary, and counts from 0 there."""
    if len(stages) != len(boundaries) + 1 or list(boundaries) != sorted(boundaries):
        raise ValueError("join needs one boundary fewer than it has stages, in ascending order")
    passed = [0, *(boundary for boundary in boundaries if boundary <= t)]
    return stage_at(stages[len(passed) - 1], t - passed[-1])
