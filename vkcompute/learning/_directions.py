"""The rules that look at a whole tensor. Each gives a direction u, for w ← w − lr·u."""

from __future__ import annotations

from collections.abc import Callable
from math import prod, sqrt
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from .._array import Array
from .._backend import Shape, StateKind
from .._checks import choice, count
from .._lazy import LazyModule
from .._maths import Function
from . import _rules

if TYPE_CHECKING:
    from .. import ops
    from ..ops import _launch
    from ._composite import WholeTensor
else:
    ops, _launch = LazyModule("ops"), LazyModule("ops._launch")

_FLOAT32_EPSILON = 2.0**-23


class Composite(NamedTuple):
    scalars: Any  # a NamedTuple with the field `lr`
    direction: Callable[[WholeTensor], Array]
    states: tuple[StateKind, ...]
    # For weights of a shape, that of each state, or None for one that they do not have.
    state_shapes: Callable[[Shape], tuple[Shape | None, ...]] | None = None
    only_matrices: bool = False


def _mean_square(x: Array, *axes: int) -> Array:
    """It keeps the axes. With none given, it is over them all."""
    over = axes or range(x.ndim)
    return _launch.apply(
        Function.MULTIPLY, x, x, over=over, scale=1 / prod(x.shape[i] for i in over)
    )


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


def _adam_direction(s: LambScalars) -> _rules.AdamScalars:
    return _rules.adam_scalars(-1, s.beta1, s.beta2, s.epsilon, s.beta1**s.step, s.beta2**s.step)


def lamb(t: WholeTensor) -> Array:
    w = t.weights()
    u = _launch.apply(
        Function.MULTIPLY_ADD,
        t.numbers.weight_decay,
        w,
        t.through(_rules.ADAM, _adam_direction, states=2),
    )
    w_size, u_size = _root_mean_square(w), _root_mean_square(u)
    return u * ops.where(ops.minimum(w_size, u_size), w_size / u_size, 1.0)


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
    s, g, rate, trained = t.numbers, t.gradient(), attrgetter("rate"), t.mask()

    def mean_square(x: Array, *axes: int) -> Array:
        return _among(trained, _mean_square(x, *axes), *axes)

    weight_size = ops.maximum(ops.sqrt(mean_square(t.weights())), s.epsilon2)
    if g.ndim < 2:
        variance = t.blended(2, g * g, rate, masked=True)
    else:
        across, down = g.ndim - 1, g.ndim - 2
        rows = t.blended(0, mean_square(g, across), rate)
        columns = t.blended(1, mean_square(g, down), rate)
        trained_rows = None if trained is None else trained.max(across, keepdims=True)
        typical = _among(trained_rows, rows.mean(down, keepdims=True), down)
        variance = rows / ops.maximum(typical, s.epsilon1) * columns
    variance = ops.maximum(variance, s.epsilon1 * s.epsilon1)
    variance = ops.sqrt(variance)
    g = g / variance
    del variance
    return g * (weight_size / ops.maximum(ops.sqrt(mean_square(g)) / s.d, 1.0))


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


def _momentum(s: MuonScalars) -> _rules.MuonMomentumScalars:
    return _rules.MuonMomentumScalars(s.momentum, 1 - s.momentum, s.nesterov)


def muon(t: WholeTensor) -> Array:
    s, (rows, columns), (steps, adjustment) = t.numbers, t.shape, t.structure
    x = t.through(_rules.MUON_MOMENTUM, _momentum, states=1)
    x = x / ops.maximum(_root_mean_square(x) * sqrt(x.size), s.epsilon)
    tall = rows > columns
    for _ in range(steps):
        gram = x.T @ x if tall else x @ x.T
        polynomial = ops.matmul(s.c * gram, gram, s.b * gram)
        x = ops.matmul(*(x, polynomial) if tall else (polynomial, x), s.a * x)
    if adjustment == "match_rms_adamw":
        return x * (0.2 * sqrt(max(rows, columns)))
    return x * sqrt(rows / columns) if tall else x


LAMB = Composite(LambScalars, lamb, ("signed", "positive"))
ADAFACTOR = Composite(AdafactorScalars, adafactor, ("exact",) * 3, _adafactor_shapes)
MUON = Composite(MuonScalars, muon, ("signed",), only_matrices=True)
