"""Adagrad and Adadelta."""

from typing import NamedTuple

import numpy as np

from .._base.checks import count, non_negative, up_to_one
from .._kernels.update.rule import Rule
from ._direct_calls import (
    AnyArray,
    DirectCalls,
    Updated,
    checked_rate,
    required,
    update_one,
    with_decay,
)
from ._sgd_rule import Results, Values


class AdagradScalars(NamedTuple):
    step_size: float
    epsilon: float


def adagrad_scalars(lr: float, lr_decay: float, epsilon: float, t: int) -> AdagradScalars:
    return AdagradScalars(lr / (1 + (t - 1) * lr_decay), epsilon)


def adagrad(s: AdagradScalars, w: Values, g: Values, total: Values) -> Results:
    total += g * g
    w -= s.step_size * (g / (np.sqrt(total) + s.epsilon))
    return w, total


ADAGRAD = Rule("adagrad", AdagradScalars, adagrad, ("positive",))


def adagrad_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    square_sum: AnyArray,
    learning_rate: float = 1e-2,
    epsilon: float = 1e-10,
    *,
    lr_decay: float = 0.0,
    step: int = 1,
    weight_decay: float = 0.0,
    clear_grad: bool = False,
) -> Updated:
    """One step of Adagrad; `step` matters only to `lr_decay`. Returns the weights and sum."""
    scalars = adagrad_scalars(
        checked_rate(learning_rate),
        non_negative("lr_decay", lr_decay),
        non_negative("epsilon", epsilon),
        count("step", step, 1),
    )
    states, row = required(square_sum=square_sum), (with_decay(weight_decay), scalars)
    return update_one(self.compute, ADAGRAD, weights, gradients, states, row, clear_grad)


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
) -> Updated:
    """One step of Adadelta. Returns the weights and both averages."""
    scalars = adadelta_scalars(
        checked_rate(learning_rate), up_to_one("rho", rho), non_negative("epsilon", epsilon)
    )
    states = required(square_avg=square_avg, acc_delta=acc_delta)
    row = with_decay(weight_decay), scalars
    return update_one(self.compute, ADADELTA, weights, gradients, states, row, clear_grad)
