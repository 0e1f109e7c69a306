"""Adagrad."""

from typing import Any, NamedTuple

import numpy as np

from .._base.checks import count, non_negative
from .._kernels.update.rule import Results, Rule, Values
from .._update.direct import AnyArray, DirectCalls, checked_rate, with_decay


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
) -> Any:
    """One step of Adagrad; `step` matters only to `lr_decay`. Returns the weights and sum."""
    scalars = adagrad_scalars(
        checked_rate(learning_rate),
        non_negative("lr_decay", lr_decay),
        non_negative("epsilon", epsilon),
        count("step", step, 1),
    )
    states, row = dict(square_sum=square_sum), (with_decay(weight_decay), scalars)
    return self._update(ADAGRAD, weights, gradients, states, row, clear_grad)
