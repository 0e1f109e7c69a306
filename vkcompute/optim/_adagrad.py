"""Adagrad, and Adadelta, which grew out of it."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from ..learning._adagrad import ADADELTA, ADAGRAD, adadelta_scalars, adagrad_scalars
from ._optimizer import Optimizer
from ._options import Options
from ._parameters import Params
from ._settings import Real, Settings
from ._state import Progress

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Adagrad(Optimizer):
    """Adagrad (Duchi et al., 2011).

    s ← s + g²,  starting from initial_accumulator_value
    w ← w − lr / (1 + (t − 1) · lr_decay) · g / (√s + ε)
    """

    _rule = ADAGRAD
    _states = (("sum", None),)
    _sparse_gradients = "taken"
    _if_unsaved: ClassVar[Settings] = {"initial_accumulator_value": 0.0}

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-2,
        lr_decay: Real = 0.0,
        weight_decay: Real = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: Real = 1e-10,
        **options: Unpack[Options],
    ) -> None:
        settings = dict(
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
        )
        super().__init__(params, settings, options)

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        return adagrad_scalars(group["lr"], group["lr_decay"], group["eps"], now.step)


class Adadelta(Optimizer):
    """Adadelta (Zeiler, 2012).

    v ← ρv + (1 − ρ)g²
    Δ = g · √(u + ε) / √(v + ε)
    u ← ρu + (1 − ρ)Δ²
    w ← w − lr · Δ
    """

    _rule = ADADELTA
    _states = (("square_avg", None), ("acc_delta", None))

    def __init__(
        self,
        params: Params,
        lr: Real = 1.0,
        rho: Real = 0.9,
        eps: Real = 1e-6,
        weight_decay: Real = 0.0,
        **options: Unpack[Options],
    ) -> None:
        settings = dict(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)
        super().__init__(params, settings, options)

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        return adadelta_scalars(group["lr"], group["rho"], group["eps"])
