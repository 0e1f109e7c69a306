"""Optimizers whose step depends on a whole tensor: its norm, its rows, or its singular vectors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._base.checks import (
    at_least_one,
    finite,
    non_negative,
    not_positive,
    optional_non_negative,
    up_to_one,
)
from ..learning import _lamb
from ..learning._adafactor import ADAFACTOR, adafactor_scalars
from ..learning._muon import MUON, iterations, muon_scalars, rate_adjustment
from ._core import State, StepState
from ._optimizer import Optimizer
from ._parameters import Params
from ._settings import Betas, Options, Plain, Real, Settings, constants, settings_in

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LAMB(Optimizer):
    """Adam with a step in proportion to each tensor's norm (You et al., 2020).

    u = m̂ / (√v̂ + ε) + λw
    w ← w − lr · u · ‖w‖ / ‖u‖,  where the ratio is 1 if either norm is 0
    """

    rule = _lamb.LAMB
    states = (State("exp_avg"), State("exp_avg_sq"))

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Real = 1e-6,
        weight_decay: Real = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, settings_in(locals()), options)

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        (beta1, beta2), decay = group["betas"], group["weight_decay"]
        return _lamb.lamb_scalars(group["lr"], beta1, beta2, group["eps"], decay, now.step)


class Adafactor(Optimizer):
    """Adafactor (Shazeer and Stern, 2018). A matrix keeps one number for each row and column.

    R and C move toward the means of g² along the rows and columns, at the rate t^beta2_decay
    u = g / max(√(R·C / mean(R)), ε₁)
    w ← (1 − lr·λ)w − min(lr, 1/√t) · max(RMS(w), ε₂) · u / max(1, RMS(u) / d)
    """

    rule = ADAFACTOR
    states = (State("row_var"), State("col_var"), State("variance"))
    checks = {
        "beta2_decay": not_positive,
        "eps": constants(optional_non_negative, non_negative),
        "d": at_least_one,
    }

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-2,
        beta2_decay: Real = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: Real = 1.0,
        weight_decay: Real = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, settings_in(locals()), options)

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        return adafactor_scalars(
            group["lr"], group["beta2_decay"], group["eps"], group["d"], now.step
        )


class Muon(Optimizer):
    """Momentum, orthogonalized (Jordan et al., 2024). It is for the hidden layers' matrices.

    m ← μm + (1 − μ)g;  X = μm + (1 − μ)g with nesterov, and else m;  X ← X / ‖X‖
    X ← aX + b(XXᵀ)X + c(XXᵀ)²X,  ns_steps times
    w ← (1 − lr·λ)w − lr · √max(1, rows / columns) · X
    """

    rule = MUON
    states = (State("momentum_buffer"),)
    checks = {
        "momentum": up_to_one,
        "ns_coefficients": constants(finite, finite, finite),
        "ns_steps": Plain(iterations),
        "adjust_lr_fn": Plain(rate_adjustment),
    }

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-3,
        weight_decay: Real = 0.1,
        momentum: Real = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: Real = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, settings_in(locals()), options)

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        names = "lr", "momentum", "nesterov", "ns_coefficients", "eps"
        return muon_scalars(*(group[name] for name in names))
