"""Gradient descent, with momentum. Other updates are built from its rule."""

from typing import Any, NamedTuple

from .._base.checks import count, flag, up_to_one
from .._kernels.update.rule import CommonScalars, Hyperparameters, Results, Rule, Values
from .._update.direct import AnyArray, DirectCalls, checked_momentum, checked_rate, with_decay


class SgdScalars(NamedTuple):
    lr: float
    momentum: float
    one_minus_dampening: float
    nesterov: float


def plain_sgd(lr: float) -> SgdScalars:
    """With no velocity, w ← w − lr·g. Other updates are built from this."""
    return SgdScalars(lr, 0.0, 0.0, 0.0)


def toward_gradient(share: float) -> Hyperparameters:
    """SGD's row for w ← w + share·(g − w)."""
    return CommonScalars(shrink=1 - share), plain_sgd(-share)


def sgd(s: SgdScalars, w: Values, g: Values, velocity: Values) -> Results:
    if velocity is not None:
        velocity *= s.momentum
        velocity += s.one_minus_dampening * g
        g = g + s.momentum * velocity if s.nesterov else velocity
    w -= s.lr * g
    return w, velocity


SGD = Rule("sgd", SgdScalars, sgd, ("signed",))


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
) -> Any:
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
    return self._update(SGD, weights, gradients, states, row, clear_grad, optional=states)
