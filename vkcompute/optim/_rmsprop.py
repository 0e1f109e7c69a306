"""RMSprop."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from ..learning._rmsprop import RMSPROP, rmsprop_scalars
from ._optimizer import Optimizer
from ._options import Options
from ._parameters import Params
from ._settings import Real, Settings
from ._state import Progress

if TYPE_CHECKING:
    from typing_extensions import Unpack


class RMSprop(Optimizer):
    """RMSprop (Tieleman and Hinton, 2012).

        v ← αv + (1 − α)g²
        w ← w − lr · g / (√v + ε)

    The centered form (Graves, 2013) takes the square of the moving average of g from v. With
    momentum, the quotient is accumulated as SGD accumulates g.
    """

    _rule = RMSPROP
    _states = (("square_avg", None), ("momentum_buffer", "momentum"), ("grad_avg", "centered"))
    _if_unsaved: ClassVar[Settings] = {"momentum": 0.0, "centered": False}

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-2,
        alpha: Real = 0.99,
        eps: Real = 1e-8,
        weight_decay: Real = 0.0,
        momentum: Real = 0.0,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        settings = dict(
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
        )
        super().__init__(params, settings, options)

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        names = "lr", "alpha", "eps", "momentum", "state_dtype"
        return rmsprop_scalars(*(group[name] for name in names))
