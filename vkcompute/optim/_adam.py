"""Adam, and the two classes that are Adam under other settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from ..learning._adam import ADAM, AFFECT_ADAM, adam_scalars
from ._optimizer import Optimizer
from ._options import Options
from ._parameters import Params
from ._settings import Betas, Real, Settings
from ._state import Progress

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015).

        m ← β₁m + (1 − β₁)g
        v ← β₂v + (1 − β₂)g²
        w ← w − lr · m̂ / (√v̂ + ε),  where m̂ = m / (1 − β₁ᵗ) and v̂ = v / (1 − β₂ᵗ)

    With amsgrad, the largest v so far takes the place of v in the last line. Weight decay adds λw
    to g, or with decoupled_weight_decay multiplies w by 1 − lr·λ.
    """

    _rule = ADAM
    _states = (("exp_avg", None), ("exp_avg_sq", None), ("max_exp_avg_sq", "amsgrad"))
    _if_unsaved: ClassVar[Settings] = {"amsgrad": False}

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Real = 1e-8,
        weight_decay: Real = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        settings = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(params, settings, options)

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        (beta1, beta2), t = group["betas"], now.step
        return adam_scalars(group["lr"], beta1, beta2, group["eps"], beta1**t, beta2**t)


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019): w ← (1 − lr·λ)w first."""

    _fixed: ClassVar[Settings] = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Real = 1e-8,
        weight_decay: Real = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if "decoupled_weight_decay" in options:
            raise TypeError("AdamW has no option 'decoupled_weight_decay'; its decay always is")
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )


class AffectAdam(Adam):
    """Adam's arguments and numbers through the affect-adam shader, with L2 folded in."""

    _rule = AFFECT_ADAM
