"""The rule of SGD. Other updates are built from it, so it stands apart from its direct call."""

from typing import Any, NamedTuple

from .._kernels.update.rule import CommonScalars, Hyperparameters, Rule

# A rule is written with augmented assignments, so that it works in place on a block of an array
# and just as well on a single number. Its scalars are derived in float64.
Values = Any  # a block, a number, or None for a state that is switched off


Results = tuple[Values, ...]


class SgdScalars(NamedTuple):
    lr: float
    momentum: float
    one_minus_dampening: float
    nesterov: float


def plain_sgd(lr: float) -> SgdScalars:
    """With no velocity, w ← w − lr·g. Other updates are built from this."""
    return SgdScalars(lr, 0.0, 0.0, 0.0)


def toward_gradient(share: float) -> Hyperparameters:
    """SGD's row for w ← w + share·(g − w)."""
    return CommonScalars(shrink=1 - share), plain_sgd(-share)


def sgd(s: SgdScalars, w: Values, g: Values, velocity: Values) -> Results:
    if velocity is not None:
        velocity *= s.momentum
        velocity += s.one_minus_dampening * g
        g = g + s.momentum * velocity if s.nesterov else velocity
    w -= s.lr * g
    return w, velocity


SGD = Rule("sgd", SgdScalars, sgd, ("signed",))
