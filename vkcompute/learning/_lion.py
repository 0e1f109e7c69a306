"""Lion."""

from typing import Any, NamedTuple

import numpy as np

from .._kernels.update.rule import Results, Rule, Values
from .._update.direct import AnyArray, DirectCalls, adam_settings, with_decay


class LionScalars(NamedTuple):
    lr: float
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float


def lion_scalars(lr: float, beta1: float, beta2: float) -> LionScalars:
    return LionScalars(lr, beta1, 1 - beta1, beta2, 1 - beta2)


def lion(s: LionScalars, w: Values, g: Values, m: Values) -> Results:
    w -= s.lr * np.sign(s.beta1 * m + s.one_minus_beta1 * g)
    m *= s.beta2
    m += s.one_minus_beta2 * g
    return w, m


LION = Rule("lion", LionScalars, lion, ("signed",), decouples_decay=True)


def lion_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    moment1: AnyArray,
    learning_rate: float = 1e-4,
    beta1: float = 0.9,
    beta2: float = 0.99,
    clear_grad: bool = False,
    *,
    weight_decay: float = 0.0,
) -> Any:
    """One step of Lion, whose weight decay is decoupled. Returns the weights and the moment."""
    lr, beta1, beta2, _ = adam_settings(learning_rate, beta1, beta2, 0.0)
    row = with_decay(weight_decay, lr, True), lion_scalars(lr, beta1, beta2)
    states = dict(moment1=moment1)
    return self._update(LION, weights, gradients, states, row, clear_grad)
