"""Adadelta."""

from typing import Any, NamedTuple

import numpy as np

from .._base.checks import non_negative, up_to_one
from .._kernels.update.rule import Results, Rule, Values
from .._update.direct import AnyArray, DirectCalls, checked_rate, with_decay


class AdadeltaScalars(NamedTuple):
    lr: float
    rho: float
    one_minus_rho: float
    epsilon: float


def adadelta_scalars(lr: float, rho: float, epsilon: float) -> AdadeltaScalars:
    return AdadeltaScalars(lr, rho, 1 - rho, epsilon)


def adadelta(s: AdadeltaScalars, w: Values, g: Values, v: Values, u: Values) -> Results:
    v *= s.rho
    v += s.one_minus_rho * g * g
    delta = np.sqrt(u + s.epsilon) / np.sqrt(v + s.epsilon) * g
    u *= s.rho
    u += s.one_minus_rho * delta * delta
    w -= s.lr * delta
    return w, v, u


ADADELTA = Rule("adadelta", AdadeltaScalars, adadelta, ("positive", "positive"))


def adadelta_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    square_avg: AnyArray,
    acc_delta: AnyArray,
    learning_rate: float = 1.0,
    rho: float = 0.9,
    epsilon: float = 1e-6,
    *,
    weight_decay: float = 0.0,
    clear_grad: bool = False,
) -> Any:
    """One step of Adadelta. Returns the weights and both averages."""
    scalars = adadelta_scalars(
        checked_rate(learning_rate), up_to_one("rho", rho), non_negative("epsilon", epsilon)
    )
    states = dict(square_avg=square_avg, acc_delta=acc_delta)
    row = with_decay(weight_decay), scalars
    return self._update(ADADELTA, weights, gradients, states, row, clear_grad)
