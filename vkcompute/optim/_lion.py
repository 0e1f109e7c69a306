"""Lion."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..learning._lion import LION, lion_scalars
from ._optimizer import Optimizer
from ._options import Options
from ._parameters import Params
from ._settings import Betas, Real, Settings
from ._state import Progress

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Lion(Optimizer):
    """Lion (Chen et al., 2023). It wants a rate 3 to 10 times smaller than AdamW's.

    w ← (1 − lr·λ)w − lr · sign(β₁m + (1 − β₁)g)
    m ← β₂m + (1 − β₂)g
    """

    _rule = LION
    _decay_kind = "decoupled"
    _states = (("exp_avg", None),)

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: Real = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay), options)

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        return lion_scalars(group["lr"], *group["betas"])
