"""Adam, and the optimizers that change a part of it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._array.modes import refuse_reading
from .._base.checks import count, finite, non_negative
from .._base.errors import Error
from .._base.interrupts import held
from .._kernels.update.rule import TensorFlags
from .._update.operands import check_shape, check_weights, note_changes, operand_of
from .._update.update import Update
from ..learning._adam import ADAM, AFFECT_ADAM, adam_scalars
from ..learning._adamax import ADAMAX, adamax_scalars
from ..learning._nadam import NADAM, nadam_momentum, nadam_scalars
from ..learning._radam import RADAM, radam_scalars
from ..learning._schedule_free import SCHEDULE_FREE, schedule_free_scalars
from ..learning._sgd import SGD, toward_gradient
from ..learning._sparse_adam import SPARSE_ADAM, sparse_adam_scalars
from ._core import State, StepState
from ._optimizer import Optimizer
from ._parameters import Params, weights_of
from ._settings import FLAG, Betas, Options, Plain, Real, Settings, settings_in
from ._state import codes_and_scales

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015).

        m ← β₁m + (1 − β₁)g
        v ← β₂v + (1 − β₂)g²
        w ← w − lr · m̂ / (√v̂ + ε),  where m̂ = m / (1 − β₁ᵗ) and v̂ = v / (1 − β₂ᵗ)

    With amsgrad, the largest v so far takes the place of v in the last line. Weight decay adds λw
    to g, or with decoupled_weight_decay multiplies w by 1 − lr·λ.
    """

    rule = ADAM
    states = (State("exp_avg"), State("exp_avg_sq"), State("max_exp_avg_sq", if_set="amsgrad"))
    checks = {"amsgrad": FLAG}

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
        super().__init__(params, settings_in(locals()), options)

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        (beta1, beta2), t = group["betas"], now.step
        return adam_scalars(group["lr"], beta1, beta2, group["eps"], beta1**t, beta2**t)


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019): w ← (1 − lr·λ)w first."""

    fixed = {"decoupled_weight_decay": True}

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

    rule = AFFECT_ADAM


class NAdam(Optimizer):
    """Adam with Nesterov momentum (Dozat, 2016).

        μₜ = β₁(1 − ½ · 0.96^(t · momentum_decay)),  Pₜ = μ₁ ⋯ μₜ
        m̂ = μₜ₊₁m / (1 − Pₜ₊₁) + (1 − μₜ)g / (1 − Pₜ)

    All else is as in Adam.
    """

    rule = NADAM
    states = (State("exp_avg"), State("exp_avg_sq"))
    numbers = ("mu_product",)
    checks = {"momentum_decay": non_negative}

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
        super().__init__(params, settings_in(locals()), options)

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        (beta1, beta2), decay, t = group["betas"], group["momentum_decay"], now.step
        product = now.numbers.get("mu_product", 1.0) * nadam_momentum(beta1, decay, t)
        now.numbers["mu_product"] = product
        return nadam_scalars(group["lr"], beta1, beta2, group["eps"], decay, t, product)


class RAdam(Optimizer):
    """Adam with a rectified rate (Liu et al., 2020).

    ρ∞ = 2 / (1 − β₂) − 1,  ρₜ = ρ∞ − 2tβ₂ᵗ / (1 − β₂ᵗ)
    r = √((ρₜ − 4)(ρₜ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρₜ))
    w ← w − lr · m̂ · r√(1 − β₂ᵗ) / (√v + ε)  once ρₜ > 5, and until then  w ← w − lr · m̂
    """

    rule = RADAM
    states = (State("exp_avg"), State("exp_avg_sq"))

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
        super().__init__(params, settings_in(locals()), options)

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        beta1, beta2 = group["betas"]
        return radam_scalars(group["lr"], beta1, beta2, group["eps"], now.step)


class Adamax(Optimizer):
    """Adam under the infinity norm (Kingma and Ba, 2015).

    u ← max(β₂u, |g| + ε)
    w ← w − lr · m̂ / u
    """

    rule = ADAMAX
    states = (State("exp_avg"), State("exp_inf"))

    def __init__(
        self,
        params: Params,
        lr: Real = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: Real = 1e-8,
        weight_decay: Real = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, settings_in(locals()), options)

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        beta1, beta2 = group["betas"]
        return adamax_scalars(group["lr"], beta1, beta2, group["eps"], now.step)


class SparseAdam(Optimizer):
    """Adam for sparse gradients. Only the rows that a gradient has are moved, with their moments.

    w ← w − lr · √(1 − β₂ᵗ) / (1 − β₁ᵗ) · m / (√v + ε),  where t counts the tensor's steps
    """

    rule = SPARSE_ADAM
    states = (State("exp_avg"), State("exp_avg_sq"))
    sparse_gradients = "needed"

    def __init__(
        self,
        params: Params,
        lr: Real = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Real = 1e-8,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        settings = dict(lr=lr, betas=betas, eps=eps)
        super().__init__(params, settings, dict(options, maximize=maximize))

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        beta1, beta2 = group["betas"]
        return sparse_adam_scalars(group["lr"], beta1, beta2, group["eps"], now.step)


class ScheduleFreeAdamW(Optimizer):
    """AdamW that needs no schedule (Defazio et al., 2024).

        z ← z − lr · (g / (√v̂ + ε) + λy),  with g taken at y
        x ← (1 − c)x + cz,  where c is this step's share of the sum of tʳ · (largest lr so far)ᵖ
        y = β₁x + (1 − β₁)z

    The parameters hold y while training. `eval()` puts x in them, to evaluate or to keep, and
    `train()` goes back.
    """

    rule = SCHEDULE_FREE
    states = (State("z", starts_as_weights=True), State("exp_avg_sq"))
    numbers = ("weight_sum", "lr_max")
    checks = {
        "warmup_steps": Plain(count),
        "r": finite,
        "weight_lr_power": non_negative,
        "train_mode": FLAG,
    }

    def __init__(
        self,
        params: Params,
        lr: Real = 0.0025,
        betas: Betas = (0.9, 0.999),
        eps: Real = 1e-8,
        weight_decay: Real = 0.0,
        warmup_steps: int = 0,
        r: Real = 0.0,
        weight_lr_power: Real = 2.0,
        *,
        train_mode: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, settings_in(locals()), options)

    def train(self) -> Self:
        """Put the point at which gradients are taken back in the parameters."""
        return self._switch(True)

    def eval(self) -> Self:
        """Put the average in the parameters, to evaluate or to keep."""
        return self._switch(False)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        for part in (config, *config["groups"]):
            part["settings"].pop("train_mode", None)  # It is state, which a config does not hold.
        return config

    @staticmethod
    def check_together(group: Settings) -> None:
        if group["betas"][0] == 0:
            raise ValueError("betas[0] must be above 0, or the weights hold nothing of x")

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        if not group["train_mode"]:
            raise Error("the optimizer is in eval mode; call its train() before a step")
        (beta1, beta2), t = group["betas"], now.step
        lr = group["lr"] * min(1.0, t / max(1, group["warmup_steps"]))
        lr_max = max(lr, now.numbers.get("lr_max", 0.0))
        weight = t ** group["r"] * lr_max ** group["weight_lr_power"]
        weight_sum = now.numbers.get("weight_sum", 0.0) + weight
        now.numbers.update(weight_sum=weight_sum, lr_max=lr_max)
        share, is_first = weight / weight_sum if weight_sum else 0.0, "z" in now.untouched
        eps, decay = group["eps"], group["weight_decay"]
        return schedule_free_scalars(lr, beta1, beta2, eps, decay, t, share, is_first)

    def _switch(self, training: bool) -> Self:
        """Each weight moves along the line through z: a step of SGD with z as its gradient."""
        refuse_reading("the optimizer's mode")
        self._core.refuse_while_averaged("train() or eval()")
        entries, groups = self._core.entries(), self._core.current_settings()
        entries = [
            entry
            for entry in entries
            if groups[entry.group]["train_mode"] != training and "z" in entry.visible_state()
        ]
        backend, weights = self._core.backend, weights_of(entries)
        z = [operand_of(codes_and_scales(entry.arrays["z"])[0]) for entry in entries]
        for entry, memory, own in zip(entries, weights, z, strict=True):
            check_weights(backend, memory, entry.label)
            check_shape(own, memory, f"z of {entry.label}")
        masks = [operand_of(entry.mask) for entry in entries]
        operands = [z, masks, weights, *[[None] * len(entries)] * 2]
        flags = [TensorFlags(entry.group) for entry in entries]
        shares = [1 - (g["betas"][0] if training else 1 / g["betas"][0]) for g in groups]
        rows = [toward_gradient(share) for share in shares]
        with held:
            if entries:
                update = Update(backend, backend.cache.workspace, SGD, flags)
                update.run(operands, rows[: entries[-1].group + 1])
            note_changes([entry.data for entry in entries])
            for group in self.param_groups:
                group["train_mode"] = training
        return self
