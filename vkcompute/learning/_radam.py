"""RAdam."""

from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from .._base.checks import count
from .._kernels.update.rule import Results, Rule, Values
from .._update.direct import AnyArray, DirectCalls, adam_settings, with_decay


class RadamScalars(NamedTuple):
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    step_size: float
    epsilon: float
    adaptive: float


def radam_scalars(lr: float, beta1: float, beta2: float, epsilon: float, t: int) -> RadamScalars:
    rho_limit = 2 / (1 - beta2) - 1
    rho = rho_limit - 2 * t * beta2**t / (1 - beta2**t)
    step_size, adaptive = lr / (1 - beta1**t), rho > 5
    if adaptive:
        rectifier = (rho - 4) * (rho - 2) * rho_limit / ((rho_limit - 4) * (rho_limit - 2) * rho)
        step_size *= sqrt(rectifier * (1 - beta2**t))
    return RadamScalars(beta1, 1 - beta1, beta2, 1 - beta2, step_size, epsilon, float(adaptive))


def radam(s: RadamScalars, w: Values, g: Values, m: Values, v: Values) -> Results:
    m *= s.beta1
    m += s.one_minus_beta1 * g
    v *= s.beta2
    v += s.one_minus_beta2 * g * g
    w -= s.step_size * (m / (np.sqrt(v) + s.epsilon) if s.adaptive else m)
    return w, m, v


RADAM = Rule("radam", RadamScalars, radam, ("signed", "positive"))


def radam_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    moment1: AnyArray,
    moment2: AnyArray,
    learning_rate: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    *,
    step: int,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
    clear_grad: bool = False,
) -> Any:
    """Step number `step` of RAdam, counted from 1. Returns the weights and both moments."""
    lr, beta1, beta2, epsilon = adam_settings(learning_rate, beta1, beta2, epsilon)
    scalars = radam_scalars(lr, beta1, beta2, epsilon, count("step", step, 1))
    states = dict(moment1=moment1, moment2=moment2)
    row = with_decay(weight_decay, lr, decoupled_weight_decay), scalars
    return self._update(RADAM, weights, gradients, states, row, clear_grad)
