"""Rprop."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from .._base.checks import non_negative, positive
from ..learning._rprop import RPROP, RpropScalars
from ._optimizer import Optimizer
from ._options import Options
from ._parameters import Params
from ._settings import CHECKS, Checks, Real, Settings, constants
from ._state import Progress

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Rprop(Optimizer):
    """Resilient backpropagation (Riedmiller and Braun, 1993), for gradients of whole data sets.

    Each weight has a step size, which starts as lr and stays within `step_sizes`. That grows by
    etas[1] while the gradient keeps its sign. Where the sign turns, it shrinks by etas[0], and the
    weight rests for a step. Otherwise  w ← w − sign(g) · size.
    """

    _rule = RPROP
    _decay_kind = "own"
    _states = (("prev", None), ("step_size", None))
    _checks: ClassVar[Checks] = {
        **CHECKS,
        "etas": constants(positive, positive),
        "step_sizes": constants(non_negative, non_negative),
    }

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, dict(lr=lr, etas=etas, step_sizes=step_sizes), options)

    @staticmethod
    def _check_together(group: Settings) -> None:
        if not group["etas"][0] < 1 < group["etas"][1]:
            raise ValueError(f"etas must be one below 1 and one above it, not {group['etas']}")
        if group["step_sizes"][0] > group["step_sizes"][1]:
            raise ValueError(f"step_sizes must have the smaller first, not {group['step_sizes']}")

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        # A size is 0 before its first step, which a mask may put off, or if it may shrink to 0.
        starts = "step_size" in now.untouched or group["step_sizes"][0] > 0
        return RpropScalars(group["lr"] * starts, *group["etas"], *group["step_sizes"])
