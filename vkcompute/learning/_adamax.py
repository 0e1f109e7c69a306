"""Adamax."""

from typing import Any, NamedTuple

import numpy as np

from .._base.checks import count
from .._kernels.update.rule import Results, Rule, Values
from .._update.direct import AnyArray, DirectCalls, adam_settings, with_decay


class AdamaxScalars(NamedTuple):
    beta1: float
    one_minus_beta1: float
    beta2: float
    step_size: float
    epsilon: float


def adamax_scalars(lr: float, beta1: float, beta2: float, epsilon: float, t: int) -> AdamaxScalars:
    return AdamaxScalars(beta1, 1 - beta1, beta2, lr / (1 - beta1**t), epsilon)


def adamax(s: AdamaxScalars, w: Values, g: Values, m: Values, u: Values) -> Results:
    m *= s.beta1
    m += s.one_minus_beta1 * g
    u = np.maximum(s.beta2 * u, np.abs(g) + s.epsilon)
    w -= s.step_size * (m / u)
    return w, m, u


ADAMAX = Rule("adamax", AdamaxScalars, adamax, ("signed", "positive"))


def adamax_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    moment1: AnyArray,
    moment2: AnyArray,
    learning_rate: float = 2e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    *,
    step: int,
    weight_decay: float = 0.0,
    clear_grad: bool = False,
) -> Any:
    """Step number `step` of Adamax, counted from 1. `moment2` is the infinity norm."""
    lr, beta1, beta2, epsilon = adam_settings(learning_rate, beta1, beta2, epsilon)
    scalars = adamax_scalars(lr, beta1, beta2, epsilon, count("step", step, 1))
    states = dict(moment1=moment1, moment2=moment2)
    row = with_decay(weight_decay), scalars
    return self._update(ADAMAX, weights, gradients, states, row, clear_grad)
