"""The other optimizers that treat each weight by itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._base.checks import below_one, non_negative, positive, up_to_one
from ..learning import _asgd, _sgd
from ..learning._adadelta import ADADELTA, adadelta_scalars
from ..learning._adagrad import ADAGRAD, adagrad_scalars
from ..learning._lion import LION, lion_scalars
from ..learning._rmsprop import RMSPROP, rmsprop_scalars
from ..learning._rprop import RPROP, RpropScalars, check_etas_and_sizes
from ..learning._sgd import check_nesterov, sgd_scalars
from ._core import State, StepState
from ._optimizer import Optimizer
from ._parameters import Params
from ._settings import FLAG, Betas, Options, Real, Settings, constants, settings_in

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum as in Sutskever et al. (2013).

        v ← momentum · v + (1 − dampening)g,  starting from v = g
        w ← w − lr · v,  or with nesterov  w ← w − lr · (g + momentum · v)

    Without momentum it is w ← w − lr · g, and keeps no array of state.
    """

    rule = _sgd.SGD
    states = (State("momentum_buffer", if_set="momentum"),)
    checks = {"dampening": up_to_one}
    sparse_gradients = "taken"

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
        super().__init__(params, settings_in(locals()), options)

    @staticmethod
    def check_together(group: Settings) -> None:
        check_nesterov(group["nesterov"], group["momentum"], group["dampening"])

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        first_step = "momentum_buffer" in now.untouched
        return sgd_scalars(
            group["lr"], group["momentum"], group["dampening"], group["nesterov"], first_step
        )


class Momentum(Optimizer):
    """Descent along a moving average of the gradients.

    v ← βv + (1 − β)g,  starting from v = 0
    w ← w − lr · v
    """

    rule = _sgd.SGD
    states = (State("momentum_buffer"),)
    checks = {"beta": below_one}

    def __init__(
        self,
        params: Params,
        lr: Real = 0.01,
        beta: Real = 0.9,
        weight_decay: Real = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, settings_in(locals()), options)

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        beta = group["beta"]
        return sgd_scalars(group["lr"], beta, beta, nesterov=False, first_step=False)


class ASGD(Optimizer):
    """Averaged gradient descent (Polyak and Juditsky, 1992). The state `ax` is the average.

        w ← (1 − lambd · η)w − ηg;  ax ← ax + μ(w − ax)
        η ← lr / (1 + lambd · lr · t)^alpha;  μ ← 1 / max(1, t − t0)

    η starts as lr and μ as 1. So, as in torch, a new rate takes effect a step late.
    """

    rule = _asgd.ASGD
    states = (State("ax", starts_as_weights=True),)
    numbers = ("eta", "mu")
    checks = dict.fromkeys(("lambd", "alpha", "t0"), non_negative)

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
        super().__init__(params, settings_in(locals()), options)

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        lr, lambd, numbers = group["lr"], group["lambd"], now.numbers
        eta, mu = numbers.get("eta", float(lr)), numbers.get("mu", 1.0)
        rates = _asgd.asgd_rates(lr, lambd, group["alpha"], group["t0"], now.step)
        numbers["eta"], numbers["mu"] = rates
        return _asgd.AsgdScalars(eta, 1 - lambd * eta, mu)


class Adagrad(Optimizer):
    """Adagrad (Duchi et al., 2011).

    s ← s + g²,  starting from initial_accumulator_value
    w ← w − lr / (1 + (t − 1) · lr_decay) · g / (√s + ε)
    """

    rule = ADAGRAD
    states = (State("sum"),)
    checks = {"lr_decay": non_negative, "initial_accumulator_value": non_negative}
    sparse_gradients = "taken"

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
        super().__init__(params, settings_in(locals()), options)

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        return adagrad_scalars(group["lr"], group["lr_decay"], group["eps"], now.step)


class Adadelta(Optimizer):
    """Adadelta (Zeiler, 2012).

    v ← ρv + (1 − ρ)g²
    Δ = g · √(u + ε) / √(v + ε)
    u ← ρu + (1 − ρ)Δ²
    w ← w − lr · Δ
    """

    rule = ADADELTA
    states = (State("square_avg"), State("acc_delta"))
    checks = {"rho": up_to_one}

    def __init__(
        self,
        params: Params,
        lr: Real = 1.0,
        rho: Real = 0.9,
        eps: Real = 1e-6,
        weight_decay: Real = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, settings_in(locals()), options)

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        return adadelta_scalars(group["lr"], group["rho"], group["eps"])


class RMSprop(Optimizer):
    """RMSprop (Tieleman and Hinton, 2012).

        v ← αv + (1 − α)g²
        w ← w − lr · g / (√v + ε)

    The centered form (Graves, 2013) takes the square of the moving average of g from v. With
    momentum, the quotient is accumulated as SGD accumulates g.
    """

    rule = RMSPROP
    states = (
        State("square_avg"),
        State("momentum_buffer", if_set="momentum"),
        State("grad_avg", if_set="centered"),
    )
    checks = {"alpha": up_to_one, "centered": FLAG}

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
        super().__init__(params, settings_in(locals()), options)

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        names = "lr", "alpha", "eps", "momentum", "state_dtype"
        return rmsprop_scalars(*(group[name] for name in names))


class Rprop(Optimizer):
    """Resilient backpropagation (Riedmiller and Braun, 1993), for gradients of whole data sets.

    Each weight has a step size, which starts as lr and stays within `step_sizes`. That grows by
    etas[1] while the gradient keeps its sign. Where the sign turns, it shrinks by etas[0], and the
    weight rests for a step. Otherwise  w ← w − sign(g) · size.
    """

    rule = RPROP
    states = (State("prev"), State("step_size"))
    checks = {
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
        super().__init__(params, settings_in(locals()), options)

    @staticmethod
    def check_together(group: Settings) -> None:
        check_etas_and_sizes(group["etas"], group["step_sizes"])

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        # A size is 0 before its first step, which a mask may put off, or if it may shrink to 0.
        starts = "step_size" in now.untouched or group["step_sizes"][0] > 0
        return RpropScalars(group["lr"] if starts else 0.0, *group["etas"], *group["step_sizes"])


class Lion(Optimizer):
    """Lion (Chen et al., 2023). It wants a rate 3 to 10 times smaller than AdamW's.

    w ← (1 − lr·λ)w − lr · sign(β₁m + (1 − β₁)g)
    m ← β₂m + (1 − β₂)g
    """

    rule = LION
    states = (State("exp_avg"),)

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: Real = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, settings_in(locals()), options)

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        return lion_scalars(group["lr"], *group["betas"])
