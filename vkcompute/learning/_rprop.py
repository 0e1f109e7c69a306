"""Rprop."""

from typing import Any, NamedTuple

import numpy as np

from .._base.checks import non_negative, positive, several
from .._kernels.update.formats import select
from .._kernels.update.rule import CommonScalars, Results, Rule, Values
from .._update.direct import AnyArray, DirectCalls, checked_rate


class RpropScalars(NamedTuple):
    first_size: float  # takes the place of a size of 0
    eta_minus: float
    eta_plus: float
    smallest: float
    largest: float


def rprop(s: RpropScalars, w: Values, g: Values, previous: Values, size: Values) -> Results:
    agreement, zero = g * previous, np.float32(0)
    size = select(size == 0, s.first_size, size)
    size = select(agreement > 0, size * s.eta_plus, select(agreement < 0, size * s.eta_minus, size))
    size = np.minimum(np.maximum(size, s.smallest), s.largest)
    previous = select(agreement < 0, zero, g)
    w -= select(previous > 0, size, select(previous < 0, -size, zero))
    return w, previous, size


RPROP = Rule("rprop", RpropScalars, rprop, ("signed", "positive"))


def check_etas_and_sizes(etas: tuple[float, ...], step_sizes: tuple[float, ...]) -> None:
    if not etas[0] < 1 < etas[1]:
        raise ValueError(f"etas must be one below 1 and one above it, not {etas}")
    if step_sizes[0] > step_sizes[1]:
        raise ValueError(f"step_sizes must have the smaller first, not {step_sizes}")


def rprop_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    prev: AnyArray,
    step_size: AnyArray,
    learning_rate: float = 1e-2,
    etas: tuple[float, float] = (0.5, 1.2),
    step_sizes: tuple[float, float] = (1e-6, 50),
    *,
    clear_grad: bool = False,
) -> Any:
    """One step of Rprop. A size of 0 starts as the rate. Returns the weights and both states."""
    factors = several("etas", etas, (positive, positive))
    limits = several("step_sizes", step_sizes, (non_negative, non_negative))
    check_etas_and_sizes(factors, limits)
    row = CommonScalars(), RpropScalars(checked_rate(learning_rate), *factors, *limits)
    states = dict(prev=prev, step_size=step_size)
    return self._update(RPROP, weights, gradients, states, row, clear_grad)
