"""Each rule in Python, beside the scalars that it shares with its shader.

The scalars are derived here in float64. A rule is written with augmented assignments, so that it
works in place on a block of an array and just as well on a single number.
"""

from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from .._backend import Rule, Shared

Values = Any  # a block, a number, or None for a state that is switched off
Results = tuple[Values, ...]


def decay(lr: float, weight_decay: float, decoupled: bool, gradient_factor: float = 1.0) -> Shared:
    """L2 adds λw to the gradient; decoupled decay multiplies w by 1 − lr·λ."""
    if decoupled:
        return Shared(gradient_factor, 0.0, 1 - lr * weight_decay)
    return Shared(gradient_factor, weight_decay, 1.0)


class AdamScalars(NamedTuple):
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    step_size: float
    epsilon: float


def adam_scalars(
    lr: float, beta1: float, beta2: float, epsilon: float, beta1_t: float, beta2_t: float
) -> AdamScalars:
    """Both bias corrections are folded into the step size and epsilon, which saves a division."""
    root = sqrt(1 - beta2_t)
    return AdamScalars(
        beta1, 1 - beta1, beta2, 1 - beta2, lr * root / (1 - beta1_t), epsilon * root
    )


def adam(s: AdamScalars, w: Values, g: Values, m: Values, v: Values, v_max: Values) -> Results:
    m *= s.beta1
    m += s.one_minus_beta1 * g
    v *= s.beta2
    v += s.one_minus_beta2 * g * g
    if v_max is not None:
        v_max = np.maximum(v_max, v)
    w -= s.step_size * (m / (np.sqrt(v if v_max is None else v_max) + s.epsilon))
    return w, m, v, v_max


class SgdScalars(NamedTuple):
    lr: float
    momentum: float
    one_minus_dampening: float
    nesterov: float


def sgd_scalars(
    lr: float, momentum: float, dampening: float, nesterov: bool, first_step: bool
) -> SgdScalars:
    """As in torch, the velocity starts as the first gradient, undampened."""
    if first_step:
        dampening = 0.0
    return SgdScalars(lr, momentum, 1 - dampening, float(nesterov))


def sgd(s: SgdScalars, w: Values, g: Values, velocity: Values) -> Results:
    if velocity is not None:
        velocity *= s.momentum
        velocity += s.one_minus_dampening * g
        g = g + s.momentum * velocity if s.nesterov else velocity
    w -= s.lr * g
    return w, velocity


class RmspropScalars(NamedTuple):
    lr: float
    alpha: float
    one_minus_alpha: float
    epsilon: float
    momentum: float


def rmsprop_scalars(lr: float, alpha: float, epsilon: float, momentum: float) -> RmspropScalars:
    return RmspropScalars(lr, alpha, 1 - alpha, epsilon, momentum)


def rmsprop(
    s: RmspropScalars, w: Values, g: Values, v: Values, velocity: Values, mean: Values
) -> Results:
    v *= s.alpha
    v += s.one_minus_alpha * g * g
    variance = v
    if mean is not None:
        mean *= s.alpha
        mean += s.one_minus_alpha * g
        # Under a steady gradient the difference cancels, and rounding can take it below zero.
        variance = np.maximum(v - mean * mean, 0)
    direction = g / (np.sqrt(variance) + s.epsilon)
    if velocity is not None:
        velocity *= s.momentum
        velocity += direction
        direction = velocity
    w -= s.lr * direction
    return w, v, velocity, mean


ADAM = Rule("adam-update", AdamScalars, adam)
AFFECT_ADAM = Rule("affect-adam", AdamScalars, adam)
SGD = Rule("sgd", SgdScalars, sgd)
RMSPROP = Rule("rmsprop", RmspropScalars, rmsprop)
