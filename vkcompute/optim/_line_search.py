"""A line search for the strong Wolfe conditions: algorithms 3.5 and 3.6 of Nocedal and Wright.

Its constants and safeguards are those that give torch's steps.
"""

from collections.abc import Callable
from math import isfinite, sqrt
from typing import Any, NamedTuple

_DECREASE, _CURVATURE = 1e-4, 0.9
_SMALLEST_MOVE = 1e-9


class Trial(NamedTuple):
    """The loss at step length `t`, with its slope along the line."""

    t: float
    loss: float
    slope: float
    gradient: Any


def _cubic_minimum(a: Trial, b: Trial, least: float, most: float) -> float:
    """Within the bounds, of the cubic through two trials. If there is none, it bisects."""
    a, b = (a, b) if a.t <= b.t else (b, a)
    try:
        bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.t - b.t)
        root = sqrt(bend * bend - a.slope * b.slope)
        t = b.t - (b.t - a.t) * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        return (least + most) / 2
    return min(max(t, least), most) if isfinite(t) else (least + most) / 2


class _Search:
    def __init__(self, evaluate: Callable[[float], Trial], start: Trial, budget: int) -> None:
        self._evaluate, self.start, self._budget, self.count = evaluate, start, budget, 0

    def at(self, t: float) -> Trial:
        self.count += 1
        return self._evaluate(t)

    @property
    def may_go_on(self) -> bool:
        return self.count <= self._budget

    def is_too_high(self, trial: Trial) -> bool:
        """Whether it fails the condition of sufficient decrease, as a loss of NaN does."""
        return not trial.loss <= self.start.loss + _DECREASE * trial.t * self.start.slope

    def is_flat(self, trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE * self.start.slope

    def widen(self, t: float) -> list[Trial]:
        """Two trials with a good step between them, or one that is good already."""
        before, trial = self.start, self.at(t)
        while self.may_go_on:
            if self.is_too_high(trial) or (self.count > 2 and trial.loss >= before.loss):
                return [before, trial]
            if self.is_flat(trial):
                return [trial]
            if trial.slope >= 0:
                return [before, trial]
            t = _cubic_minimum(before, trial, trial.t + 0.01 * (trial.t - before.t), 10 * trial.t)
            before, trial = trial, self.at(t)
        return [self.start, trial]

    def narrow(self, ends: list[Trial], largest_entry: float) -> Trial:
        best, other = ends[::-1] if ends[1].loss < ends[0].loss else ends
        was_at_an_edge = False
        while self.may_go_on and abs(best.t - other.t) * largest_entry >= _SMALLEST_MOVE:
            left, right = sorted((best.t, other.t))
            t, margin = _cubic_minimum(best, other, left, right), 0.1 * (right - left)
            # A second trial in a row near an end would gain too little, so it is moved inward.
            is_at_an_edge = min(right - t, t - left) < margin
            if is_at_an_edge and (was_at_an_edge or not left < t < right):
                t, is_at_an_edge = right - margin if right - t < t - left else left + margin, False
            was_at_an_edge, trial = is_at_an_edge, self.at(t)
            if self.is_too_high(trial) or trial.loss >= best.loss:
                best, other = (trial, best) if trial.loss < best.loss else (best, trial)
            elif self.is_flat(trial):
                return trial
            else:
                best, other = trial, best if trial.slope * (other.t - best.t) >= 0 else other
        return best


def strong_wolfe(
    evaluate: Callable[[float], Trial], start: Trial, t: float, largest_entry: float, budget: int
) -> tuple[Trial, int]:
    """The trial to take, and how many it has made: a first one at `t`, and `budget` more at most.

    `largest_entry` is that of the direction.
    """
    search = _Search(evaluate, start, budget)
    ends = search.widen(t)
    return (ends[0] if len(ends) == 1 else search.narrow(ends, largest_entry)), search.count
