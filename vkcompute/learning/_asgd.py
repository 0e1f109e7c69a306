"""The rule of averaged gradient descent."""

from typing import NamedTuple

from .._kernels.update.rule import Rule
from ._sgd_rule import Results, Values


class AsgdScalars(NamedTuple):
    eta: float
    decay: float  # 1 − λη
    mu: float


def asgd(s: AsgdScalars, w: Values, g: Values, mean: Values) -> Results:
    w *= s.decay
    w -= s.eta * g
    return w, w if s.mu == 1 else mean + s.mu * (w - mean)


ASGD = Rule("asgd", AsgdScalars, asgd, ("exact",))
