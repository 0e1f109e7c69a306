"""LAMB."""

from typing import Any, NamedTuple

import numpy as np

from .._base.checks import count, non_negative
from .._kernels.update.rule import CommonScalars, Results, Rule, Values
from .._update.composite import Composite
from .._update.direct import AnyArray, DirectCalls, adam_settings
from ._adam import adam_scalars


class LambScalars(NamedTuple):
    lr: float
    weight_decay: float
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    correction: float  # of both moments' bias
    epsilon: float


def lamb_scalars(
    lr: float, beta1: float, beta2: float, epsilon: float, weight_decay: float, t: int
) -> LambScalars:
    adam = adam_scalars(1, beta1, beta2, epsilon, beta1**t, beta2**t)
    return LambScalars(lr, weight_decay, *adam)


def lamb(s: LambScalars, w: Values, g: Values, m: Values, v: Values) -> Results:
    m *= s.beta1
    m += s.one_minus_beta1 * g
    v *= s.beta2
    v += s.one_minus_beta2 * g * g
    return s.correction * (m / (np.sqrt(v) + s.epsilon)) + s.weight_decay * w, m, v


def _step_size(s: LambScalars, w_size: float, u_size: float) -> float:
    return s.lr * (w_size / u_size) if w_size and u_size else s.lr


LAMB_RULE = Rule("lamb", LambScalars, lamb, ("signed", "positive"), step_size=_step_size)
LAMB = Composite(
    LambScalars,
    lambda stages, columns: stages.measure_and_apply(LAMB_RULE, columns),
    LAMB_RULE.states,
)


def lamb_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    moment1: AnyArray,
    moment2: AnyArray,
    learning_rate: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-6,
    *,
    step: int,
    weight_decay: float = 0.0,
    clear_grad: bool = False,
) -> Any:
    """Step number `step` of LAMB, counted from 1. Returns the weights and both moments."""
    settings, t = adam_settings(learning_rate, beta1, beta2, epsilon), count("step", step, 1)
    decay = non_negative("weight_decay", weight_decay)
    row = CommonScalars(), lamb_scalars(*settings, decay, t)
    states = dict(moment1=moment1, moment2=moment2)
    return self._update(LAMB, weights, gradients, states, row, clear_grad)
