"""NAdam."""

from math import pow, sqrt
from typing import Any, NamedTuple

import numpy as np

from .._base.checks import count, non_negative
from .._kernels.update.rule import Results, Rule, Values
from .._update.direct import AnyArray, DirectCalls, adam_settings, with_decay


class NadamScalars(NamedTuple):
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    gradient_step: float
    momentum_step: float
    epsilon: float


def nadam_momentum(beta1: float, momentum_decay: float, t: int) -> float:
    return beta1 * (1 - 0.5 * pow(0.96, t * momentum_decay))


def nadam_scalars(
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    momentum_decay: float,
    t: int,
    mu_product: float,
) -> NadamScalars:
    """`mu_product` is the product of the momenta of steps 1 to t."""
    mu, mu_next = (nadam_momentum(beta1, momentum_decay, step) for step in (t, t + 1))
    root = sqrt(1 - beta2**t)
    steps = (
        lr * root * (1 - mu) / (1 - mu_product),
        lr * root * mu_next / (1 - mu_product * mu_next),
    )
    return NadamScalars(beta1, 1 - beta1, beta2, 1 - beta2, *steps, epsilon * root)


def nadam(s: NadamScalars, w: Values, g: Values, m: Values, v: Values) -> Results:
    m *= s.beta1
    m += s.one_minus_beta1 * g
    v *= s.beta2
    v += s.one_minus_beta2 * g * g
    w -= (s.gradient_step * g + s.momentum_step * m) / (np.sqrt(v) + s.epsilon)
    return w, m, v


NADAM = Rule("nadam", NadamScalars, nadam, ("signed", "positive"))


def _mu_product(beta1: float, momentum_decay: float, step: int) -> float:
    product = 1.0
    for t in range(1, step + 1):
        product *= nadam_momentum(beta1, momentum_decay, t)
        if 1 - product == 1:  # It has vanished, which takes some dozens of steps.
            break
    return product


def nadam_update(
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
    decoupled_weight_decay: bool = False,
    momentum_decay: float = 4e-3,
    clear_grad: bool = False,
) -> Any:
    """Step number `step` of NAdam, counted from 1. Returns the weights and both moments."""
    lr, beta1, beta2, epsilon = adam_settings(learning_rate, beta1, beta2, epsilon)
    t, momentum_decay = count("step", step, 1), non_negative("momentum_decay", momentum_decay)
    product = _mu_product(beta1, momentum_decay, t)
    scalars = nadam_scalars(lr, beta1, beta2, epsilon, momentum_decay, t, product)
    states = dict(moment1=moment1, moment2=moment2)
    row = with_decay(weight_decay, lr, decoupled_weight_decay), scalars
    return self._update(NADAM, weights, gradients, states, row, clear_grad)
