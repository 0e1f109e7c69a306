"""LAMB, Adafactor and Muon. Each computes a direction from a whole tensor."""

from math import prod, sqrt
from typing import Any, NamedTuple

from .. import ops
from .._array.arithmetic import MULTIPLY, MULTIPLY_ADD
from .._array.array import Array
from .._array.operands import apply
from .._base.checks import (
    at_least_one,
    choice,
    count,
    finite,
    flag,
    non_negative,
    not_positive,
    optional_non_negative,
    several,
    up_to_one,
)
from .._base.tensor import Shape
from .._kernels.update.rule import CommonScalars, Rule
from ._adam import ADAM, AdamScalars, adam_scalars
from ._composite import Composite, WholeTensor
from ._direct_calls import (
    AnyArray,
    DirectCalls,
    Updated,
    adam_settings,
    checked_rate,
    required,
    update_one,
    with_decay,
)
from ._sgd_rule import Results, Values

_FLOAT32_EPSILON = 2.0**-23


def _mean_square(x: Array, *axes: int) -> Array:
    """It keeps the axes. With none given, it is over them all."""
    over = axes or range(x.ndim)
    return apply(MULTIPLY, x, x, over=over, scale=1 / prod(x.shape[i] for i in over))


def _among(trained: Array | None, mean: Array, *axes: int) -> Array:
    """From a mean in which the frozen entries are zeros to one that leaves them out."""
    if trained is None:
        return mean
    share = trained.mean(axes or None, keepdims=True)
    return mean / ops.where(share, share, 1.0)


def _root_mean_square(x: Array) -> Array:
    return ops.sqrt(_mean_square(x))


class LambScalars(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    step: float


def _adam_direction(s: LambScalars) -> AdamScalars:
    return adam_scalars(-1, s.beta1, s.beta2, s.epsilon, s.beta1**s.step, s.beta2**s.step)


def lamb(t: WholeTensor) -> Array:
    w = t.weights()
    u = apply(
        MULTIPLY_ADD,
        t.numbers.weight_decay,
        w,
        t.through(ADAM, _adam_direction, states=2),
    )
    w_size, u_size = _root_mean_square(w), _root_mean_square(u)
    return u * ops.where(ops.minimum(w_size, u_size), w_size / u_size, 1.0)


LAMB = Composite(LambScalars, lamb, ("signed", "positive"))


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
) -> Updated:
    """Step number `step` of LAMB, counted from 1. Returns the weights and both moments."""
    settings, t = adam_settings(learning_rate, beta1, beta2, epsilon), count("step", step, 1)
    decay = non_negative("weight_decay", weight_decay)
    row = CommonScalars(), LambScalars(*settings, decay, t)
    states = required(moment1=moment1, moment2=moment2)
    return update_one(self.compute, LAMB, weights, gradients, states, row, clear_grad)


class AdafactorScalars(NamedTuple):
    lr: float
    rate: float  # 1 − β₂
    epsilon1: float
    epsilon2: float
    d: float


def adafactor_scalars(
    lr: float, beta2_decay: float, epsilons: tuple[float | None, float], d: float, t: int
) -> AdafactorScalars:
    first, second = epsilons
    first = _FLOAT32_EPSILON if first is None else first
    return AdafactorScalars(min(lr, 1 / sqrt(t)), t**beta2_decay, first, second, d)


def _adafactor_shapes(shape: Shape) -> tuple[Shape | None, ...]:
    if len(shape) < 2:
        return None, None, shape
    return (*shape[:-1], 1), (*shape[:-2], 1, shape[-1]), None


def adafactor(t: WholeTensor) -> Array:
    s, g, trained = t.numbers, t.gradient(), t.mask()

    def mean_square(x: Array, *axes: int) -> Array:
        return _among(trained, _mean_square(x, *axes), *axes)

    weight_size = ops.maximum(ops.sqrt(mean_square(t.weights())), s.epsilon2)
    if g.ndim < 2:
        variance = t.blended(2, g * g, "rate", masked=True)
    else:
        across, down = g.ndim - 1, g.ndim - 2
        rows = t.blended(0, mean_square(g, across), "rate")
        columns = t.blended(1, mean_square(g, down), "rate")
        trained_rows = None if trained is None else trained.max(across, keepdims=True)
        typical = _among(trained_rows, rows.mean(down, keepdims=True), down)
        variance = rows / ops.maximum(typical, s.epsilon1) * columns
    variance = ops.maximum(variance, s.epsilon1 * s.epsilon1)
    variance = ops.sqrt(variance)
    g = g / variance
    del variance
    return g * (weight_size / ops.maximum(ops.sqrt(mean_square(g)) / s.d, 1.0))


ADAFACTOR = Composite(AdafactorScalars, adafactor, ("exact",) * 3, _adafactor_shapes)


def adafactor_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    row_var: AnyArray | None = None,
    col_var: AnyArray | None = None,
    learning_rate: float = 1e-2,
    beta2_decay: float = -0.8,
    epsilon: tuple[float | None, float] = (None, 1e-3),
    d: float = 1.0,
    *,
    step: int,
    variance: AnyArray | None = None,
    weight_decay: float = 0.0,
    clear_grad: bool = False,
) -> Updated:
    """Step number `step` of Adafactor, counted from 1. Returns the weights and the states.

    Weights of shape (..., m, n) take a `row_var` of (..., m, 1) and a `col_var` of (..., 1, n).
    With fewer axes they take a `variance` of their own shape instead.
    """
    lr = checked_rate(learning_rate)
    scalars = adafactor_scalars(
        lr,
        not_positive("beta2_decay", beta2_decay),
        several("epsilon", epsilon, (optional_non_negative, non_negative)),
        at_least_one("d", d),
        count("step", step, 1),
    )
    states = {"row_var": row_var, "col_var": col_var, "variance": variance}
    row = with_decay(weight_decay, lr, True), scalars
    return update_one(self.compute, ADAFACTOR, weights, gradients, states, row, clear_grad)


class MuonMomentumScalars(NamedTuple):
    momentum: float
    one_minus_momentum: float
    nesterov: float


def muon_momentum(s: MuonMomentumScalars, result: Values, g: Values, m: Values) -> Results:
    m *= s.momentum
    m += s.one_minus_momentum * g
    return s.momentum * m + s.one_minus_momentum * g if s.nesterov else m, m


MUON_MOMENTUM = Rule("muon-momentum", MuonMomentumScalars, muon_momentum, ("signed",))


class MuonScalars(NamedTuple):
    lr: float
    momentum: float
    nesterov: float
    a: float
    b: float
    c: float
    epsilon: float


def muon_scalars(
    lr: float, momentum: float, nesterov: bool, coefficients: tuple[float, ...], epsilon: float
) -> MuonScalars:
    a, b, c = coefficients
    return MuonScalars(lr, momentum, float(nesterov), a, b, c, epsilon)


def iterations(name: str, value: Any) -> int:
    if (steps := count(name, value)) >= 100:
        raise ValueError(f"{name} must be below 100, not {steps}")
    return steps


def rate_adjustment(name: str, value: Any) -> Any:
    return choice(name, value, (None, "original", "match_rms_adamw"))


def _momentum(s: MuonScalars) -> MuonMomentumScalars:
    return MuonMomentumScalars(s.momentum, 1 - s.momentum, s.nesterov)


def muon(t: WholeTensor) -> Array:
    s, (rows, columns), (steps, adjustment) = t.numbers, t.shape, t.structure
    x = t.through(MUON_MOMENTUM, _momentum, states=1)
    x = x / ops.maximum(_root_mean_square(x) * sqrt(x.size), s.epsilon)
    tall = rows > columns
    for _ in range(steps):
        gram = x.T @ x if tall else x @ x.T
        polynomial = ops.matmul(s.c * gram, gram, s.b * gram)
        x = ops.matmul(*(x, polynomial) if tall else (polynomial, x), s.a * x)
    if adjustment == "match_rms_adamw":
        return x * (0.2 * sqrt(max(rows, columns)))
    return x * sqrt(rows / columns) if tall else x


MUON = Composite(MuonScalars, muon, ("signed",), only_matrices=True)


def muon_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    momentum_buffer: AnyArray,
    learning_rate: float = 1e-3,
    momentum: float = 0.95,
    nesterov: bool = True,
    epsilon: float = 1e-7,
    *,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    weight_decay: float = 0.1,
    clear_grad: bool = False,
) -> Updated:
    """One step of Muon, for a matrix. Returns the weights and the buffer."""
    scalars = muon_scalars(
        checked_rate(learning_rate),
        up_to_one("momentum", momentum),
        flag("nesterov", nesterov),
        several("ns_coefficients", ns_coefficients, (finite, finite, finite)),
        non_negative("epsilon", epsilon),
    )
    structure = (
        iterations("ns_steps", ns_steps),
        rate_adjustment("adjust_lr_fn", adjust_lr_fn),
    )
    states = required(momentum_buffer=momentum_buffer)
    row = with_decay(weight_decay, scalars.lr, True), scalars
    return update_one(self.compute, MUON, weights, gradients, states, row, clear_grad, structure)
