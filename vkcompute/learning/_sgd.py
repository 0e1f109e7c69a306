"""Gradient descent, with momentum."""

from .._base.checks import count, flag, up_to_one
from ._direct_calls import (
    AnyArray,
    DirectCalls,
    Updated,
    checked_momentum,
    checked_rate,
    update_one,
    with_decay,
)
from ._sgd_rule import SGD, SgdScalars


def check_nesterov(nesterov: bool, momentum: float, dampening: float) -> None:
    if nesterov and (momentum == 0 or dampening != 0):
        raise ValueError("nesterov needs a momentum above 0 and a dampening of 0")


def sgd_scalars(
    lr: float, momentum: float, dampening: float, nesterov: bool, first_step: bool
) -> SgdScalars:
    """As in torch, the velocity starts as the first gradient, undampened."""
    if first_step:
        dampening = 0.0
    return SgdScalars(lr, momentum, 1 - dampening, float(nesterov))


def sgd_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    momentum_buffer: AnyArray | None = None,
    learning_rate: float = 1e-3,
    momentum: float = 0.0,
    dampening: float = 0.0,
    nesterov: bool = False,
    clear_grad: bool = False,
    *,
    step: int | None = None,
    weight_decay: float = 0.0,
) -> Updated:
    """One step of SGD. Returns the weights, or with a momentum buffer, both.

    The buffer starts from zeros. `step=1` leaves the first gradient undampened, as torch does.
    """
    momentum = checked_momentum(momentum, momentum_buffer)
    dampening = up_to_one("dampening", dampening)
    nesterov = flag("nesterov", nesterov)
    check_nesterov(nesterov, momentum, dampening)
    first_step = step is not None and count("step", step) == 1
    scalars = sgd_scalars(checked_rate(learning_rate), momentum, dampening, nesterov, first_step)
    states = {"momentum_buffer": momentum_buffer}
    row = with_decay(weight_decay), scalars
    return update_one(self.compute, SGD, weights, gradients, states, row, clear_grad)
