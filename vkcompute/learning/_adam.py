"""Adam, AMSGrad and AffectAdam."""

from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from .._base.checks import count, up_to_one
from .._kernels.update.rule import Results, Rule, Values
from .._update.direct import AnyArray, DirectCalls, adam_settings, with_decay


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


ADAM = Rule("adam-update", AdamScalars, adam, ("signed", "positive", "positive"))
AFFECT_ADAM = ADAM._replace(shader="affect-adam")


def adam_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    moment1: AnyArray,
    moment2: AnyArray,
    learning_rate: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    beta1_t: float = 0.0,
    beta2_t: float = 0.0,
    clear_grad: bool = False,
    *,
    step: int | None = None,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
    max_moment2: AnyArray | None = None,
) -> Any:
    """One step of Adam, or AMSGrad with `max_moment2`. Returns the weights and the moments.

    `beta1_t` and `beta2_t` are the powers βᵗ, where 0 or 1 means no bias correction.
    `step=t`, counted from 1, computes them instead.
    """
    lr, beta1, beta2, epsilon = adam_settings(learning_rate, beta1, beta2, epsilon)
    powers = up_to_one("beta1_t", beta1_t) % 1, up_to_one("beta2_t", beta2_t) % 1
    if step is not None:
        if any(powers):
            raise ValueError("give either step or beta1_t and beta2_t, not both")
        t = count("step", step)
        powers = beta1**t % 1, beta2**t % 1  # Those of step 0 are 1.
    scalars = adam_scalars(lr, beta1, beta2, epsilon, *powers)
    states = dict(moment1=moment1, moment2=moment2, max_moment2=max_moment2)
    row = with_decay(weight_decay, lr, decoupled_weight_decay), scalars
    return self._update(ADAM, weights, gradients, states, row, clear_grad, ["max_moment2"])


def affect_adam_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    moment1: AnyArray,
    moment2: AnyArray,
    learning_rate: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
    timestep: int = 1,
    clear_grad: bool = False,
) -> Any:
    """Step number `timestep` of AffectAdam. Returns the weights and both moments."""
    lr, beta1, beta2, epsilon = adam_settings(learning_rate, beta1, beta2, epsilon)
    t = count("timestep", timestep)
    scalars = adam_scalars(lr, beta1, beta2, epsilon, beta1**t % 1, beta2**t % 1)
    states = dict(moment1=moment1, moment2=moment2, max_moment2=None)
    row = with_decay(weight_decay), scalars
    return self._update(AFFECT_ADAM, weights, gradients, states, row, clear_grad, ["max_moment2"])
