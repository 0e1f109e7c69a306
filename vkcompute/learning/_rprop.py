"""The rule of Rprop."""

from typing import NamedTuple

import numpy as np

from .._kernels.update.formats import select
from .._kernels.update.rule import Rule
from ._sgd_rule import Results, Values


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
