"""Averaged gradient descent."""

from typing import Any, NamedTuple

from .._base.checks import count, non_negative
from .._kernels.update.rule import Results, Rule, Values
from .._update.direct import AnyArray, DirectCalls, checked_rate, with_decay


class AsgdScalars(NamedTuple):
    eta: float
    decay: float  # 1 − λη
    mu: float


def asgd_rates(lr: float, lambd: float, alpha: float, t0: float, t: int) -> tuple[float, float]:
    """η and μ after t steps."""
    return lr * (1 + lambd * lr * t) ** -alpha, 1 / max(1, t - t0)


def asgd(s: AsgdScalars, w: Values, g: Values, mean: Values) -> Results:
    w *= s.decay
    w -= s.eta * g
    return w, w if s.mu == 1 else mean + s.mu * (w - mean)


ASGD = Rule("asgd", AsgdScalars, asgd, ("exact",))


def asgd_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    ax: AnyArray,
    learning_rate: float = 1e-2,
    lambd: float = 1e-4,
    alpha: float = 0.75,
    t0: float = 1e6,
    *,
    step: int,
    weight_decay: float = 0.0,
    clear_grad: bool = False,
) -> Any:
    """Step number `step` of ASGD, counted from 1. Returns the weights and their average, `ax`."""
    lambd, alpha, t0 = map(non_negative, ("lambd", "alpha", "t0"), (lambd, alpha, t0))
    eta, mu = asgd_rates(checked_rate(learning_rate), lambd, alpha, t0, count("step", step, 1) - 1)
    row = with_decay(weight_decay), AsgdScalars(eta, 1 - lambd * eta, mu)
    return self._update(ASGD, weights, gradients, dict(ax=ax), row, clear_grad)
