"""Each rule in Python, beside the scalars that it shares with its shader.

The scalars are derived here in float64. A rule is written with augmented assignments, so that it
works in place on a block of an array and just as well on a single number.
"""

from math import pow, sqrt
from typing import Any, NamedTuple

import numpy as np

from .._backend import Row, Rule, Shared

Values = Any  # a block, a number, or None for a state that is switched off
Results = tuple[Values, ...]


def decay(lr: float, weight_decay: float, decoupled: bool) -> tuple[float, float]:
    """The scalars l2 and shrink. L2 adds λw to g; decoupled decay multiplies w by 1 − lr·λ."""
    return (0.0, 1 - lr * weight_decay) if decoupled else (weight_decay, 1.0)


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


class NadamScalars(NamedTuple):
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    gradient_step: float
    momentum_step: float
    epsilon: float


def nadam_momentum(beta1: float, momentum_decay: float, t: int) -> float:
    return beta1 * (1 - 0.5 * pow(0.96, t * momentum_decay))


def nadam_scalars(
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    momentum_decay: float,
    t: int,
    mu_product: float,
) -> NadamScalars:
    """`mu_product` is the product of the momenta of steps 1 to t."""
    mu, mu_next = (nadam_momentum(beta1, momentum_decay, step) for step in (t, t + 1))
    root = sqrt(1 - beta2**t)
    steps = (
        lr * root * (1 - mu) / (1 - mu_product),
        lr * root * mu_next / (1 - mu_product * mu_next),
    )
    return NadamScalars(beta1, 1 - beta1, beta2, 1 - beta2, *steps, epsilon * root)


def nadam(s: NadamScalars, w: Values, g: Values, m: Values, v: Values) -> Results:
    m *= s.beta1
    m += s.one_minus_beta1 * g
    v *= s.beta2
    v += s.one_minus_beta2 * g * g
    w -= (s.gradient_step * g + s.momentum_step * m) / (np.sqrt(v) + s.epsilon)
    return w, m, v


class RadamScalars(NamedTuple):
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    step_size: float
    epsilon: float
    adaptive: float


def radam_scalars(lr: float, beta1: float, beta2: float, epsilon: float, t: int) -> RadamScalars:
    rho_limit = 2 / (1 - beta2) - 1
    rho = rho_limit - 2 * t * beta2**t / (1 - beta2**t)
    step_size, adaptive = lr / (1 - beta1**t), rho > 5
    if adaptive:
        rectifier = (rho - 4) * (rho - 2) * rho_limit / ((rho_limit - 4) * (rho_limit - 2) * rho)
        step_size *= sqrt(rectifier * (1 - beta2**t))
    return RadamScalars(beta1, 1 - beta1, beta2, 1 - beta2, step_size, epsilon, float(adaptive))


def radam(s: RadamScalars, w: Values, g: Values, m: Values, v: Values) -> Results:
    m *= s.beta1
    m += s.one_minus_beta1 * g
    v *= s.beta2
    v += s.one_minus_beta2 * g * g
    w -= s.step_size * (m / (np.sqrt(v) + s.epsilon) if s.adaptive else m)
    return w, m, v


class AdamaxScalars(NamedTuple):
    beta1: float
    one_minus_beta1: float
    beta2: float
    step_size: float
    epsilon: float


def adamax_scalars(lr: float, beta1: float, beta2: float, epsilon: float, t: int) -> AdamaxScalars:
    return AdamaxScalars(beta1, 1 - beta1, beta2, lr / (1 - beta1**t), epsilon)


def adamax(s: AdamaxScalars, w: Values, g: Values, m: Values, u: Values) -> Results:
    m *= s.beta1
    m += s.one_minus_beta1 * g
    u = np.maximum(s.beta2 * u, np.abs(g) + s.epsilon)
    w -= s.step_size * (m / u)
    return w, m, u


class AdagradScalars(NamedTuple):
    step_size: float
    epsilon: float


def adagrad_scalars(lr: float, lr_decay: float, epsilon: float, t: int) -> AdagradScalars:
    return AdagradScalars(lr / (1 + (t - 1) * lr_decay), epsilon)


def adagrad(s: AdagradScalars, w: Values, g: Values, total: Values) -> Results:
    total += g * g
    w -= s.step_size * (g / (np.sqrt(total) + s.epsilon))
    return w, total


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


class SgdScalars(NamedTuple):
    lr: float
    momentum: float
    one_minus_dampening: float
    nesterov: float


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


def plain_sgd(lr: float) -> SgdScalars:
    """With no velocity, w ← w − lr·g. Other updates are built from this."""
    return SgdScalars(lr, 0.0, 0.0, 0.0)


def toward_gradient(share: float) -> Row:
    """SGD's row for w ← w + share·(g − w)."""
    return Shared(shrink=1 - share), plain_sgd(-share)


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


class LionScalars(NamedTuple):
    lr: float
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float


def lion_scalars(lr: float, beta1: float, beta2: float) -> LionScalars:
    return LionScalars(lr, beta1, 1 - beta1, beta2, 1 - beta2)


def lion(s: LionScalars, w: Values, g: Values, m: Values) -> Results:
    w -= s.lr * np.sign(s.beta1 * m + s.one_minus_beta1 * g)
    m *= s.beta2
    m += s.one_minus_beta2 * g
    return w, m


class ScheduleFreeScalars(NamedTuple):
    lr: float
    y_step: float
    toward_z: float
    beta2: float
    one_minus_beta2: float
    root_correction: float
    epsilon: float
    weight_decay: float
    first_step: float


def schedule_free_scalars(
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    t: int,
    share: float,
    first_step: bool,
) -> ScheduleFreeScalars:
    """`share` is this step's weight in the average."""
    root = sqrt(1 - beta2**t)
    return ScheduleFreeScalars(
        lr=lr,
        y_step=lr * (1 - beta1 * (1 - share)),
        toward_z=share,
        beta2=beta2,
        one_minus_beta2=1 - beta2,
        root_correction=root,
        epsilon=epsilon * root,
        weight_decay=weight_decay,
        first_step=float(first_step),
    )


def schedule_free(s: ScheduleFreeScalars, y: Values, g: Values, z: Values, v: Values) -> Results:
    z = +y if s.first_step else z
    v *= s.beta2
    v += s.one_minus_beta2 * g * g
    direction = s.root_correction * (g / (np.sqrt(v) + s.epsilon)) + s.weight_decay * y
    y += s.toward_z * (z - y) - s.y_step * direction
    z -= s.lr * direction
    return y, z, v


class MuonMomentumScalars(NamedTuple):
    momentum: float
    one_minus_momentum: float
    nesterov: float


def muon_momentum(s: MuonMomentumScalars, result: Values, g: Values, m: Values) -> Results:
    m *= s.momentum
    m += s.one_minus_momentum * g
    return s.momentum * m + s.one_minus_momentum * g if s.nesterov else m, m


ADAM = Rule("adam-update", AdamScalars, adam, ("signed", "positive", "positive"))
AFFECT_ADAM = ADAM._replace(shader="affect-adam")
SGD = Rule("sgd", SgdScalars, sgd, ("signed",))
RMSPROP = Rule("rmsprop", RmspropScalars, rmsprop, ("positive", "signed", "signed"))
NADAM = Rule("nadam", NadamScalars, nadam, ("signed", "positive"))
RADAM = Rule("radam", RadamScalars, radam, ("signed", "positive"))
ADAMAX = Rule("adamax", AdamaxScalars, adamax, ("signed", "positive"))
ADAGRAD = Rule("adagrad", AdagradScalars, adagrad, ("positive",))
ADADELTA = Rule("adadelta", AdadeltaScalars, adadelta, ("positive", "positive"))
LION = Rule("lion", LionScalars, lion, ("signed",))
SCHEDULE_FREE = Rule("schedule-free", ScheduleFreeScalars, schedule_free, ("exact", "positive"))
MUON_MOMENTUM = Rule("muon-momentum", MuonMomentumScalars, muon_momentum, ("signed",))
