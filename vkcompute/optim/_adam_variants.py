"""Optimizers that keep Adam's first moment and change the rest."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from ..learning._adam_variants import (
    ADAMAX,
    NADAM,
    RADAM,
    adamax_scalars,
    nadam_momentum,
    nadam_scalars,
    radam_scalars,
)
from ..learning._sparse_adam import SPARSE_ADAM, sparse_adam_scalars
from ._optimizer import Optimizer
from ._options import Options
from ._parameters import Params
from ._settings import Betas, Real, Settings
from ._state import Progress

if TYPE_CHECKING:
    from typing_extensions import Unpack


class NAdam(Optimizer):
    """Adam with Nesterov momentum (Dozat, 2016).

        μₜ = β₁(1 − ½ · 0.96^(t · momentum_decay)),  Pₜ = μ₁ ⋯ μₜ
        m̂ = μₜ₊₁m / (1 − Pₜ₊₁) + (1 − μₜ)g / (1 − Pₜ)

    All else is as in Adam.
    """

    _rule = NADAM
    _numbers = ("mu_product",)
    _states = (("exp_avg", None), ("exp_avg_sq", None))

    def __init__(
        self,
        params: Params,
        lr: Real = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: Real = 1e-8,
        weight_decay: Real = 0.0,
        momentum_decay: Real = 4e-3,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        settings = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(params, settings, options)

    def _advance(self, group: Settings, before: Progress) -> Progress:
        t, product = before.step + 1, dict(before.numbers).get("mu_product", 1.0)
        mu = nadam_momentum(group["betas"][0], group["momentum_decay"], t)
        return Progress(t, before.untouched, (("mu_product", product * mu),))

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        beta1, beta2 = group["betas"]
        return nadam_scalars(
            group["lr"],
            beta1,
            beta2,
            group["eps"],
            group["momentum_decay"],
            now.step,
            dict(now.numbers)["mu_product"],
        )


class RAdam(Optimizer):
    """Adam with a rectified rate (Liu et al., 2020).

    ρ∞ = 2 / (1 − β₂) − 1,  ρₜ = ρ∞ − 2tβ₂ᵗ / (1 − β₂ᵗ)
    r = √((ρₜ − 4)(ρₜ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρₜ))
    w ← w − lr · m̂ · r√(1 − β₂ᵗ) / (√v + ε)  once ρₜ > 5, and until then  w ← w − lr · m̂
    """

    _rule = RADAM
    _states = (("exp_avg", None), ("exp_avg_sq", None))

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Real = 1e-8,
        weight_decay: Real = 0.0,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        settings = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(params, settings, options)

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        beta1, beta2 = group["betas"]
        return radam_scalars(group["lr"], beta1, beta2, group["eps"], now.step)


class Adamax(Optimizer):
    """Adam under the infinity norm (Kingma and Ba, 2015).

    u ← max(β₂u, |g| + ε)
    w ← w − lr · m̂ / u
    """

    _rule = ADAMAX
    _states = (("exp_avg", None), ("exp_inf", None))

    def __init__(
        self,
        params: Params,
        lr: Real = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: Real = 1e-8,
        weight_decay: Real = 0.0,
        **options: Unpack[Options],
    ) -> None:
        settings = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, settings, options)

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        beta1, beta2 = group["betas"]
        return adamax_scalars(group["lr"], beta1, beta2, group["eps"], now.step)


class SparseAdam(Optimizer):
    """Adam for sparse gradients. Only the rows that a gradient has are moved, with their moments.

    w ← w − lr · √(1 − β₂ᵗ) / (1 − β₁ᵗ) · m / (√v + ε),  where t counts the tensor's steps
    """

    _rule = SPARSE_ADAM
    _decay_kind = "own"
    _states = (("exp_avg", None), ("exp_avg_sq", None))
    _plain_in_torch = ("step",)
    _sparse_gradients = "needed"

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Real = 1e-8,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        given = cast(Options, dict(options, maximize=maximize))
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps), given)

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        beta1, beta2 = group["betas"]
        return sparse_adam_scalars(group["lr"], beta1, beta2, group["eps"], now.step)
