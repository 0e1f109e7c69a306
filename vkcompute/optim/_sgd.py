"""Gradient descent: plain, with momentum, and averaged."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from .._base.checks import non_negative
from ..learning import _asgd, _sgd_rule
from ..learning._sgd import check_nesterov, sgd_scalars
from ._optimizer import Optimizer
from ._options import Options
from ._parameters import Params
from ._settings import CHECKS, Checks, Real, Settings
from ._state import Progress

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum as in Sutskever et al. (2013).

        v ← momentum · v + (1 − dampening)g,  starting from v = g
        w ← w − lr · v,  or with nesterov  w ← w − lr · (g + momentum · v)

    Without momentum it is w ← w − lr · g, and keeps no array of state.
    """

    _rule = _sgd_rule.SGD
    _states = (("momentum_buffer", "momentum"),)
    _sparse_gradients = "taken"
    _if_unsaved: ClassVar[Settings] = {"nesterov": False}

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-3,
        momentum: Real = 0.0,
        dampening: Real = 0.0,
        weight_decay: Real = 0.0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        settings = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )
        super().__init__(params, settings, options)

    @staticmethod
    def _check_together(group: Settings) -> None:
        check_nesterov(group["nesterov"], group["momentum"], group["dampening"])

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        first_step = "momentum_buffer" in now.untouched
        return sgd_scalars(
            group["lr"], group["momentum"], group["dampening"], group["nesterov"], first_step
        )


class Momentum(Optimizer):
    """Descent along a moving average of the gradients.

    v ← βv + (1 − β)g,  starting from v = 0
    w ← w − lr · v
    """

    _rule = _sgd_rule.SGD
    _states = (("momentum_buffer", None),)

    def __init__(
        self,
        params: Params,
        lr: Real = 0.01,
        beta: Real = 0.9,
        weight_decay: Real = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, dict(lr=lr, beta=beta, weight_decay=weight_decay), options)

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        beta = group["beta"]
        return sgd_scalars(group["lr"], beta, beta, nesterov=False, first_step=False)


class ASGD(Optimizer):
    """Averaged gradient descent (Polyak and Juditsky, 1992). The state `ax` is the average.

        w ← (1 − lambd · η)w − ηg;  ax ← ax + μ(w − ax)
        η ← lr / (1 + lambd · lr · t)^alpha;  μ ← 1 / max(1, t − t0)

    η starts as lr and μ as 1. So, as in torch, a new rate takes effect a step late.
    """

    _rule = _asgd.ASGD
    _states = (("ax", None),)
    _starting_as_weights = ("ax",)
    _numbers = ("eta", "mu")
    _lags = True
    _checks: ClassVar[Checks] = {**CHECKS, **dict.fromkeys(("lambd", "alpha", "t0"), non_negative)}

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-2,
        lambd: Real = 1e-4,
        alpha: Real = 0.75,
        t0: Real = 1e6,
        weight_decay: Real = 0.0,
        **options: Unpack[Options],
    ) -> None:
        settings = dict(lr=lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay)
        super().__init__(params, settings, options)

    def _advance(self, group: Settings, before: Progress) -> Progress:
        t, lr = before.step + 1, group["lr"]
        eta = lr * (1 + group["lambd"] * lr * t) ** -group["alpha"]
        return Progress(t, before.untouched, (("eta", eta), ("mu", 1 / max(1, t - group["t0"]))))

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        numbers = dict(eta=group["lr"], mu=1.0) | dict(now.numbers)
        return _asgd.AsgdScalars(numbers["eta"], 1 - group["lambd"] * numbers["eta"], numbers["mu"])
