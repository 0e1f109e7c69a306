"""Schedule-free AdamW."""

from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from .._base.checks import count, non_negative, positive, up_to_one
from .._kernels.update.rule import CommonScalars, Results, Rule, Values
from .._update.direct import AnyArray, DirectCalls, adam_settings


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


SCHEDULE_FREE = Rule("schedule-free", ScheduleFreeScalars, schedule_free, ("exact", "positive"))


def schedule_free_adamw_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    z: AnyArray,
    moment2: AnyArray,
    learning_rate: float = 0.0025,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    *,
    step: int,
    share: float | None = None,
    weight_decay: float = 0.0,
    clear_grad: bool = False,
) -> Any:
    """Step number `step` of schedule-free AdamW. Returns the weights, `z` and `moment2`.

    Step 1 starts `z` from the weights. `share` is this step's weight in the average, by default
    1 / step. The weights to evaluate or keep are z + (weights − z) / beta1.
    """
    settings, t = adam_settings(learning_rate, beta1, beta2, epsilon), count("step", step, 1)
    positive("beta1", beta1)  # At 0 the weights would hold nothing of the average.
    share = 1 / t if share is None else up_to_one("share", share)
    decay = non_negative("weight_decay", weight_decay)
    row = CommonScalars(), schedule_free_scalars(*settings, decay, t, share, t == 1)
    states = dict(z=z, moment2=moment2)
    return self._update(SCHEDULE_FREE, weights, gradients, states, row, clear_grad)
