"""RMSprop."""

from typing import Any, NamedTuple

import numpy as np

from .._base.checks import non_negative, up_to_one
from .._kernels.update.rule import Results, Rule, Values
from .._update.direct import AnyArray, DirectCalls, checked_momentum, checked_rate, with_decay


class RmspropScalars(NamedTuple):
    lr: float
    alpha: float
    one_minus_alpha: float
    epsilon: float
    momentum: float
    least_variance: float


# As a share of the mean square: the error that the state's rounding leaves in the variance.
_LEAST_VARIANCE = {"float32": 2**-23, "bfloat16": 2**-4, "int8": 2**-2}


def rmsprop_scalars(
    lr: float, alpha: float, epsilon: float, momentum: float, state_dtype: str = "float32"
) -> RmspropScalars:
    return RmspropScalars(lr, alpha, 1 - alpha, epsilon, momentum, _LEAST_VARIANCE[state_dtype])


def rmsprop(
    s: RmspropScalars, w: Values, g: Values, v: Values, velocity: Values, mean: Values
) -> Results:
    v *= s.alpha
    v += s.one_minus_alpha * g * g
    variance = v
    if mean is not None:
        mean *= s.alpha
        mean += s.one_minus_alpha * g
        # Under a steady gradient the difference cancels, and only rounding error is left.
        variance = np.maximum(v - mean * mean, v * s.least_variance)
    direction = g / (np.sqrt(variance) + s.epsilon)
    if velocity is not None:
        velocity *= s.momentum
        velocity += direction
        direction = velocity
    w -= s.lr * direction
    return w, v, velocity, mean


RMSPROP = Rule("rmsprop", RmspropScalars, rmsprop, ("positive", "signed", "signed"))


def rmsprop_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    square_avg: AnyArray,
    learning_rate: float = 1e-2,
    alpha: float = 0.99,
    epsilon: float = 1e-8,
    clear_grad: bool = False,
    *,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    momentum_buffer: AnyArray | None = None,
    grad_avg: AnyArray | None = None,
) -> Any:
    """One step of RMSprop, centered if `grad_avg` is given.

    Returns the weights and `square_avg`, then `momentum_buffer` and `grad_avg` if given.
    """
    scalars = rmsprop_scalars(
        checked_rate(learning_rate),
        up_to_one("alpha", alpha),
        non_negative("epsilon", epsilon),
        checked_momentum(momentum, momentum_buffer),
    )
    optional = dict(momentum_buffer=momentum_buffer, grad_avg=grad_avg)
    states = dict(square_avg=square_avg) | optional
    row = with_decay(weight_decay), scalars
    return self._update(RMSPROP, weights, gradients, states, row, clear_grad, optional)
