"""The direct calls: one rule applied once to the caller's own arrays."""

from functools import partial
from typing import Any

from .._array import Array
from .._backend import Shared
from .._checks import (
    at_least_one,
    below_one,
    count,
    finite,
    flag,
    non_negative,
    not_positive,
    optional_non_negative,
    positive,
    several,
    up_to_one,
)
from .._compute import Compute
from . import _directions, _rules
from ._single import required, update_one

Tensor = Any  # a NumPy or device array
Updated = Any  # the arrays that were passed, as each call describes


class Learning:
    """Update rules on one device. Arrays are updated in place and returned.

    `weight_decay` works as in the optimizer of that name. For most it is L2, which adds
    weight_decay · weights to the gradients that the rule sees.
    `clear_grad` zeroes the gradients in the same pass.
    """

    def __init__(self, compute: Compute | None) -> None:
        self._compute = compute
        self._update = partial(update_one, compute)

    def dense_gradients(self, delta: Tensor, inputs: Tensor) -> tuple[Array, Array]:
        """The gradients of y = inputs @ weight.T + bias, averaged over the batch, on the device.

        `delta` is the gradient of y, of shape (batch, outputs), and `inputs` is (batch, inputs).
        Returns the weight's gradient, of shape (outputs, inputs), and the bias's.
        """
        from ._dense import dense_gradients  # It brings in all of `ops`.

        return dense_gradients(self._compute, delta, inputs)

    def adam_update(
        self,
        weights: Tensor,
        gradients: Tensor,
        moment1: Tensor,
        moment2: Tensor,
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
        max_moment2: Tensor | None = None,
    ) -> Updated:
        """One step of Adam, or AMSGrad with `max_moment2`. Returns the weights and the moments.

        `beta1_t` and `beta2_t` are the powers βᵗ, where 0 or 1 means no bias correction.
        `step=t`, counted from 1, computes them instead.
        """
        lr, beta1, beta2, epsilon = _adam_settings(learning_rate, beta1, beta2, epsilon)
        powers = up_to_one("beta1_t", beta1_t) % 1, up_to_one("beta2_t", beta2_t) % 1
        if step is not None:
            if any(powers):
                raise ValueError("give either step or beta1_t and beta2_t, not both")
            powers = _powers(beta1, beta2, count("step", step))
        scalars = _rules.adam_scalars(lr, beta1, beta2, epsilon, *powers)
        states = required(moment1=moment1, moment2=moment2) | {"max_moment2": max_moment2}
        row = _around(weight_decay, lr, decoupled_weight_decay), scalars
        return self._update(_rules.ADAM, weights, gradients, states, row, clear_grad)

    def affect_adam_update(
        self,
        weights: Tensor,
        gradients: Tensor,
        moment1: Tensor,
        moment2: Tensor,
        learning_rate: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        timestep: int = 1,
        clear_grad: bool = False,
    ) -> Updated:
        """Step number `timestep` of AffectAdam. Returns the weights and both moments."""
        lr, beta1, beta2, epsilon = _adam_settings(learning_rate, beta1, beta2, epsilon)
        powers = _powers(beta1, beta2, count("timestep", timestep))
        scalars = _rules.adam_scalars(lr, beta1, beta2, epsilon, *powers)
        states = required(moment1=moment1, moment2=moment2) | {"max_moment2": None}
        row = _around(weight_decay), scalars
        return self._update(_rules.AFFECT_ADAM, weights, gradients, states, row, clear_grad)

    def lion_update(
        self,
        weights: Tensor,
        gradients: Tensor,
        moment1: Tensor,
        learning_rate: float = 1e-4,
        beta1: float = 0.9,
        beta2: float = 0.99,
        clear_grad: bool = False,
        *,
        weight_decay: float = 0.0,
    ) -> Updated:
        """One step of Lion, whose weight decay is decoupled. Returns the weights and the moment."""
        lr, beta1, beta2, _ = _adam_settings(learning_rate, beta1, beta2, 0.0)
        row = _around(weight_decay, lr, True), _rules.lion_scalars(lr, beta1, beta2)
        states = required(moment1=moment1)
        return self._update(_rules.LION, weights, gradients, states, row, clear_grad)

    def sgd_update(
        self,
        weights: Tensor,
        gradients: Tensor,
        momentum_buffer: Tensor | None = None,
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
        momentum, dampening = (
            _momentum(momentum, momentum_buffer),
            up_to_one("dampening", dampening),
        )
        nesterov = flag("nesterov", nesterov)
        _rules.check_nesterov(nesterov, momentum, dampening)
        first_step = step is not None and count("step", step) == 1
        scalars = _rules.sgd_scalars(
            _rate(learning_rate), momentum, dampening, nesterov, first_step
        )
        states = {"momentum_buffer": momentum_buffer}
        row = _around(weight_decay), scalars
        return self._update(_rules.SGD, weights, gradients, states, row, clear_grad)

    def rmsprop_update(
        self,
        weights: Tensor,
        gradients: Tensor,
        square_avg: Tensor,
        learning_rate: float = 1e-2,
        alpha: float = 0.99,
        epsilon: float = 1e-8,
        clear_grad: bool = False,
        *,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        momentum_buffer: Tensor | None = None,
        grad_avg: Tensor | None = None,
    ) -> Updated:
        """One step of RMSprop, centered if `grad_avg` is given.

        Returns the weights and `square_avg`, then `momentum_buffer` and `grad_avg` if given.
        """
        scalars = _rules.rmsprop_scalars(
            _rate(learning_rate),
            up_to_one("alpha", alpha),
            non_negative("epsilon", epsilon),
            _momentum(momentum, momentum_buffer),
        )
        states = required(square_avg=square_avg)
        states |= {"momentum_buffer": momentum_buffer, "grad_avg": grad_avg}
        row = _around(weight_decay), scalars
        return self._update(_rules.RMSPROP, weights, gradients, states, row, clear_grad)

    def nadam_update(
        self,
        weights: Tensor,
        gradients: Tensor,
        moment1: Tensor,
        moment2: Tensor,
        learning_rate: float = 2e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        step: int,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        momentum_decay: float = 4e-3,
        clear_grad: bool = False,
    ) -> Updated:
        """Step number `step` of NAdam, counted from 1. Returns the weights and both moments."""
        lr, beta1, beta2, epsilon = _adam_settings(learning_rate, beta1, beta2, epsilon)
        t, momentum_decay = count("step", step, 1), non_negative("momentum_decay", momentum_decay)
        product = _mu_product(beta1, momentum_decay, t)
        scalars = _rules.nadam_scalars(lr, beta1, beta2, epsilon, momentum_decay, t, product)
        states = required(moment1=moment1, moment2=moment2)
        row = _around(weight_decay, lr, decoupled_weight_decay), scalars
        return self._update(_rules.NADAM, weights, gradients, states, row, clear_grad)

    def radam_update(
        self,
        weights: Tensor,
        gradients: Tensor,
        moment1: Tensor,
        moment2: Tensor,
        learning_rate: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        step: int,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        clear_grad: bool = False,
    ) -> Updated:
        """Step number `step` of RAdam, counted from 1. Returns the weights and both moments."""
        lr, beta1, beta2, epsilon = _adam_settings(learning_rate, beta1, beta2, epsilon)
        scalars = _rules.radam_scalars(lr, beta1, beta2, epsilon, count("step", step, 1))
        states = required(moment1=moment1, moment2=moment2)
        row = _around(weight_decay, lr, decoupled_weight_decay), scalars
        return self._update(_rules.RADAM, weights, gradients, states, row, clear_grad)

    def adamax_update(
        self,
        weights: Tensor,
        gradients: Tensor,
        moment1: Tensor,
        moment2: Tensor,
        learning_rate: float = 2e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        step: int,
        weight_decay: float = 0.0,
        clear_grad: bool = False,
    ) -> Updated:
        """Step number `step` of Adamax, counted from 1. `moment2` is the infinity norm."""
        lr, beta1, beta2, epsilon = _adam_settings(learning_rate, beta1, beta2, epsilon)
        scalars = _rules.adamax_scalars(lr, beta1, beta2, epsilon, count("step", step, 1))
        states = required(moment1=moment1, moment2=moment2)
        row = _around(weight_decay), scalars
        return self._update(_rules.ADAMAX, weights, gradients, states, row, clear_grad)

    def adagrad_update(
        self,
        weights: Tensor,
        gradients: Tensor,
        square_sum: Tensor,
        learning_rate: float = 1e-2,
        epsilon: float = 1e-10,
        *,
        lr_decay: float = 0.0,
        step: int = 1,
        weight_decay: float = 0.0,
        clear_grad: bool = False,
    ) -> Updated:
        """One step of Adagrad; `step` matters only to `lr_decay`. Returns the weights and sum."""
        scalars = _rules.adagrad_scalars(
            _rate(learning_rate),
            non_negative("lr_decay", lr_decay),
            non_negative("epsilon", epsilon),
            count("step", step, 1),
        )
        states, row = required(square_sum=square_sum), (_around(weight_decay), scalars)
        return self._update(_rules.ADAGRAD, weights, gradients, states, row, clear_grad)

    def adadelta_update(
        self,
        weights: Tensor,
        gradients: Tensor,
        square_avg: Tensor,
        acc_delta: Tensor,
        learning_rate: float = 1.0,
        rho: float = 0.9,
        epsilon: float = 1e-6,
        *,
        weight_decay: float = 0.0,
        clear_grad: bool = False,
    ) -> Updated:
        """One step of Adadelta. Returns the weights and both averages."""
        scalars = _rules.adadelta_scalars(
            _rate(learning_rate), up_to_one("rho", rho), non_negative("epsilon", epsilon)
        )
        states = required(square_avg=square_avg, acc_delta=acc_delta)
        row = _around(weight_decay), scalars
        return self._update(_rules.ADADELTA, weights, gradients, states, row, clear_grad)

    def schedule_free_adamw_update(
        self,
        weights: Tensor,
        gradients: Tensor,
        z: Tensor,
        moment2: Tensor,
        learning_rate: float = 0.0025,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        step: int,
        share: float | None = None,
        weight_decay: float = 0.0,
        clear_grad: bool = False,
    ) -> Updated:
        """Step number `step` of schedule-free AdamW. Returns the weights, `z` and `moment2`.

        Step 1 starts `z` from the weights. `share` is this step's weight in the average, by default
        1 / step. The weights to evaluate or keep are z + (weights − z) / beta1.
        """
        settings, t = _adam_settings(learning_rate, beta1, beta2, epsilon), count("step", step, 1)
        positive("beta1", beta1)  # At 0 the weights would hold nothing of the average.
        share = 1 / t if share is None else up_to_one("share", share)
        decay = non_negative("weight_decay", weight_decay)
        row = Shared(), _rules.schedule_free_scalars(*settings, decay, t, share, t == 1)
        states = required(z=z, moment2=moment2)
        return self._update(_rules.SCHEDULE_FREE, weights, gradients, states, row, clear_grad)

    def lamb_update(
        self,
        weights: Tensor,
        gradients: Tensor,
        moment1: Tensor,
        moment2: Tensor,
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
        settings, t = _adam_settings(learning_rate, beta1, beta2, epsilon), count("step", step, 1)
        decay = non_negative("weight_decay", weight_decay)
        row = Shared(), _directions.LambScalars(*settings, decay, t)
        states = required(moment1=moment1, moment2=moment2)
        return self._update(_directions.LAMB, weights, gradients, states, row, clear_grad)

    def adafactor_update(
        self,
        weights: Tensor,
        gradients: Tensor,
        row_var: Tensor | None = None,
        col_var: Tensor | None = None,
        learning_rate: float = 1e-2,
        beta2_decay: float = -0.8,
        epsilon: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        *,
        step: int,
        variance: Tensor | None = None,
        weight_decay: float = 0.0,
        clear_grad: bool = False,
    ) -> Updated:
        """Step number `step` of Adafactor, counted from 1. Returns the weights and the states.

        Weights of shape (..., m, n) take a `row_var` of (..., m, 1) and a `col_var` of (..., 1, n).
        With fewer axes they take a `variance` of their own shape instead.
        """
        lr = _rate(learning_rate)
        scalars = _directions.adafactor_scalars(
            lr,
            not_positive("beta2_decay", beta2_decay),
            several("epsilon", epsilon, (optional_non_negative, non_negative)),
            at_least_one("d", d),
            count("step", step, 1),
        )
        states = {"row_var": row_var, "col_var": col_var, "variance": variance}
        row = _around(weight_decay, lr, True), scalars
        return self._update(_directions.ADAFACTOR, weights, gradients, states, row, clear_grad)

    def muon_update(
        self,
        weights: Tensor,
        gradients: Tensor,
        momentum_buffer: Tensor,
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
        scalars = _directions.muon_scalars(
            _rate(learning_rate),
            up_to_one("momentum", momentum),
            flag("nesterov", nesterov),
            several("ns_coefficients", ns_coefficients, (finite, finite, finite)),
            non_negative("epsilon", epsilon),
        )
        structure = (
            _directions.iterations("ns_steps", ns_steps),
            _directions.rate_adjustment("adjust_lr_fn", adjust_lr_fn),
        )
        states = required(momentum_buffer=momentum_buffer)
        row = _around(weight_decay, scalars.lr, True), scalars
        return self._update(
            _directions.MUON, weights, gradients, states, row, clear_grad, structure
        )


def _around(weight_decay: float, lr: float = 0.0, decoupled: bool = False) -> Shared:
    weight_decay = non_negative("weight_decay", weight_decay)
    l2, shrink = _rules.decay(lr, weight_decay, flag("decoupled_weight_decay", decoupled))
    return Shared(l2=l2, shrink=shrink)


def _adam_settings(
    learning_rate: float, beta1: float, beta2: float, epsilon: float
) -> tuple[float, float, float, float]:
    betas = below_one("beta1", beta1), below_one("beta2", beta2)
    return _rate(learning_rate), *betas, non_negative("epsilon", epsilon)


def _mu_product(beta1: float, momentum_decay: float, step: int) -> float:
    product = 1.0
    for t in range(1, step + 1):
        product *= _rules.nadam_momentum(beta1, momentum_decay, t)
        if 1 - product == 1:  # It has vanished, which takes some dozens of steps.
            break
    return product


def _rate(learning_rate: float) -> float:
    return non_negative("learning_rate", learning_rate)


def _powers(beta1: float, beta2: float, step: int) -> tuple[float, float]:
    """Step 0 has powers of 1, which mean no bias correction."""
    return beta1**step % 1, beta2**step % 1


def _momentum(momentum: float, buffer: Tensor | None) -> float:
    momentum = non_negative("momentum", momentum)
    if momentum and buffer is None:
        raise ValueError("momentum needs a momentum_buffer; start it from zeros")
    return momentum
