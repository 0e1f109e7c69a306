"""Optimizers whose step depends on a whole tensor: its norm, its rows, or its singular vectors."""

from __future__ import annotations

from importlib import import_module
from math import sqrt
from typing import TYPE_CHECKING, Any, ClassVar

from .._backend import Shape
from .._checks import count, finite, non_negative, up_to_one
from ..learning._rules import decay
from ._optimizer import Optimizer, Options
from ._parameters import Params
from ._settings import CHECKS, Betas, Checks, Plain, Real, Settings, constants, one_of
from ._state import Progress

if TYPE_CHECKING:
    from typing_extensions import Unpack

_FLOAT32_EPSILON = 2.0**-23


def _composite(name: str) -> Any:
    """A class's rule, loaded on first use because it brings in all of `ops`."""
    return property(lambda _: getattr(import_module("vkcompute.learning._directions"), name))


class LAMB(Optimizer):
    """Adam with a step in proportion to each tensor's norm (You et al., 2020).

    u = m̂ / (√v̂ + ε) + λw
    w ← w − lr · u · ‖w‖ / ‖u‖,  where the ratio is 1 if either norm is 0
    """

    _rule = _composite("LAMB")
    _states = (("exp_avg", None), ("exp_avg_sq", None))

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Real = 1e-6,
        weight_decay: Real = 0.0,
        **options: Unpack[Options],
    ) -> None:
        settings = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, settings, options)

    def _decay(self, group: Settings) -> tuple[float, float]:
        return 0.0, 1.0

    def _scalars(self, group: Settings, now: Progress) -> Any:
        numbers = *group["betas"], group["eps"], group["weight_decay"]
        return self._rule.scalars(group["lr"], *numbers, now.step)


def _not_positive(name: str, value: Any) -> float:
    if (real := finite(name, value)) > 0:
        raise ValueError(f"{name} must be at most 0, not {real}")
    return real


def _at_least_one(name: str, value: Any) -> float:
    if (real := finite(name, value)) < 1:
        raise ValueError(f"{name} must be at least 1, not {real}")
    return real


def _none_or_non_negative(name: str, value: Any) -> float | None:
    return None if value is None else non_negative(name, value)


class Adafactor(Optimizer):
    """Adafactor (Shazeer and Stern, 2018). A matrix keeps one number for each row and column.

    R and C move toward the means of g² along the rows and columns, at the rate t^beta2_decay
    u = g / max(√(R·C / mean(R)), ε₁)
    w ← (1 − lr·λ)w − min(lr, 1/√t) · max(RMS(w), ε₂) · u / max(1, RMS(u) / d)
    """

    _rule = _composite("ADAFACTOR")
    _states = (("row_var", None), ("col_var", None), ("variance", None))
    _checks: ClassVar[Checks] = {
        **CHECKS,
        "beta2_decay": _not_positive,
        "eps": constants(_none_or_non_negative, non_negative),
        "d": _at_least_one,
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
        settings = dict(lr=lr, beta2_decay=beta2_decay, eps=eps, d=d, weight_decay=weight_decay)
        super().__init__(params, settings, options)

    def _decay(self, group: Settings) -> tuple[float, float]:
        return decay(group["lr"], group["weight_decay"], decoupled=True)

    def _scalars(self, group: Settings, now: Progress) -> Any:
        t, (eps1, eps2) = now.step, group["eps"]
        eps1 = _FLOAT32_EPSILON if eps1 is None else eps1
        lr = min(group["lr"], 1 / sqrt(t))
        return self._rule.scalars(lr, t ** group["beta2_decay"], eps1, eps2, group["d"])


def _iterations(name: str, value: Any) -> int:
    if (steps := count(name, value)) >= 100:
        raise ValueError(f"{name} must be below 100, not {steps}")
    return steps


class Muon(Optimizer):
    """Momentum, orthogonalized (Jordan et al., 2024). It is for the hidden layers' matrices.

    m ← μm + (1 − μ)g;  X = μm + (1 − μ)g with nesterov, and else m;  X ← X / ‖X‖
    X ← aX + b(XXᵀ)X + c(XXᵀ)²X,  ns_steps times
    w ← (1 − lr·λ)w − lr · √max(1, rows / columns) · X
    """

    _rule = _composite("MUON")
    _states = (("momentum_buffer", None),)
    _structure = ("ns_steps", "adjust_lr_fn")
    _checks: ClassVar[Checks] = {
        **CHECKS,
        "momentum": up_to_one,
        "ns_coefficients": constants(finite, finite, finite),
        "ns_steps": Plain(_iterations),
        "adjust_lr_fn": one_of(None, "original", "match_rms_adamw"),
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
        settings = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )
        super().__init__(params, settings, options)

    def _check_shape(self, shape: Shape, label: str) -> None:
        if len(shape) != 2:
            raise ValueError(
                f"Muon takes only matrices, and {label} has shape {shape}; give it to AdamW"
            )

    def _decay(self, group: Settings) -> tuple[float, float]:
        return decay(group["lr"], group["weight_decay"], decoupled=True)

    def _scalars(self, group: Settings, now: Progress) -> Any:
        momentum = group["momentum"], float(group["nesterov"])
        return self._rule.scalars(group["lr"], *momentum, *group["ns_coefficients"], group["eps"])
