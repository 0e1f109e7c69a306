"""NAdam, RAdam and Adamax."""

from math import pow, sqrt
from typing import NamedTuple

import numpy as np

from .._base.checks import count, non_negative
from .._kernels.update.rule import Rule
from ._direct_calls import (
    AnyArray,
    DirectCalls,
    Updated,
    adam_settings,
    required,
    update_one,
    with_decay,
)
from ._sgd_rule import Results, Values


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
) -> Updated:
    """Step number `step` of NAdam, counted from 1. Returns the weights and both moments."""
    lr, beta1, beta2, epsilon = adam_settings(learning_rate, beta1, beta2, epsilon)
    t, momentum_decay = count("step", step, 1), non_negative("momentum_decay", momentum_decay)
    product = _mu_product(beta1, momentum_decay, t)
    scalars = nadam_scalars(lr, beta1, beta2, epsilon, momentum_decay, t, product)
    states = required(moment1=moment1, moment2=moment2)
    row = with_decay(weight_decay, lr, decoupled_weight_decay), scalars
    return update_one(self.compute, NADAM, weights, gradients, states, row, clear_grad)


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
) -> Updated:
    """Step number `step` of RAdam, counted from 1. Returns the weights and both moments."""
    lr, beta1, beta2, epsilon = adam_settings(learning_rate, beta1, beta2, epsilon)
    scalars = radam_scalars(lr, beta1, beta2, epsilon, count("step", step, 1))
    states = required(moment1=moment1, moment2=moment2)
    row = with_decay(weight_decay, lr, decoupled_weight_decay), scalars
    return update_one(self.compute, RADAM, weights, gradients, states, row, clear_grad)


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
) -> Updated:
    """Step number `step` of Adamax, counted from 1. `moment2` is the infinity norm."""
    lr, beta1, beta2, epsilon = adam_settings(learning_rate, beta1, beta2, epsilon)
    scalars = adamax_scalars(lr, beta1, beta2, epsilon, count("step", step, 1))
    states = required(moment1=moment1, moment2=moment2)
    row = with_decay(weight_decay), scalars
    return update_one(self.compute, ADAMAX, weights, gradients, states, row, clear_grad)
