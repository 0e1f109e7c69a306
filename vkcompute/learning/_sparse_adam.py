"""SparseAdam."""

from math import sqrt
from typing import NamedTuple

import numpy as np

from .._kernels.update.formats import select
from .._kernels.update.rule import Results, Rule, Values


class SparseAdamScalars(NamedTuple):
    one_minus_beta1: float
    one_minus_beta2: float
    step_size: float
    epsilon: float


def sparse_adam_scalars(
    lr: float, beta1: float, beta2: float, epsilon: float, t: int
) -> SparseAdamScalars:
    step_size = lr * sqrt(1 - beta2**t) / (1 - beta1**t)
    return SparseAdamScalars(1 - beta1, 1 - beta2, step_size, epsilon)


def sparse_adam(
    s: SparseAdamScalars, w: Values, g: Values, m: Values, v: Values, touched: Values
) -> Results:
    """`touched` is no state. It marks the gradient's rows, if the others are here too."""
    new_m = m + s.one_minus_beta1 * (g - m)
    new_v = v + s.one_minus_beta2 * (g * g - v)
    new_w = w - s.step_size * (new_m / (np.sqrt(new_v) + s.epsilon))
    if touched is not None:
        moves = touched != 0
        new_w = select(moves, new_w, w)
        new_m = select(moves, new_m, m)
        new_v = select(moves, new_v, v)
    return new_w, new_m, new_v, touched


SPARSE_ADAM = Rule("sparse-adam", SparseAdamScalars, sparse_adam, ("signed", "positive", "exact"))
