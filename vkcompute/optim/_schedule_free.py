"""Schedule-free AdamW."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from .._array.compute import backend_behind
from .._array.modes import refuse_reading
from .._base.checks import count, finite, non_negative
from .._base.errors import Error
from .._base.interrupts import held
from .._kernels.update.rule import TensorFlags
from ..learning import _sgd_rule
from ..learning._operands import check_shape, check_weights, note_changes, operand_of
from ..learning._packed import codes_and_scales
from ..learning._schedule_free import SCHEDULE_FREE, schedule_free_scalars
from ..learning._sgd_rule import toward_gradient
from ..learning._step import Step
from ..learning._update import Update
from ._optimizer import Optimizer
from ._options import Options
from ._outside_steps import weights_of
from ._parameters import Params
from ._settings import CHECKS, FLAG, Betas, Checks, Plain, Real, Settings
from ._state import Progress

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class ScheduleFreeAdamW(Optimizer):
    """AdamW that needs no schedule (Defazio et al., 2024).

        z ← z − lr · (g / (√v̂ + ε) + λy),  with g taken at y
        x ← (1 − c)x + cz,  where c is this step's share of the sum of tʳ · (largest lr so far)ᵖ
        y = β₁x + (1 − β₁)z

    The parameters hold y while training. `eval()` puts x in them, to evaluate or to keep, and
    `train()` goes back.
    """

    _rule = SCHEDULE_FREE
    _decay_kind = "own"
    _states = (("z", None), ("exp_avg_sq", None))
    _starting_as_weights = ("z",)
    _numbers = ("weight_sum", "lr_max")
    _checks: ClassVar[Checks] = {
        **CHECKS,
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
        settings = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            r=r,
            weight_lr_power=weight_lr_power,
            train_mode=train_mode,
        )
        super().__init__(params, settings, options)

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
    def _check_together(group: Settings) -> None:
        if group["betas"][0] == 0:
            raise ValueError("betas[0] must be above 0, or the weights hold nothing of x")

    def _advance(self, group: Settings, before: Progress) -> Progress:
        if not group["train_mode"]:
            raise Error("the optimizer is in eval mode; call its train() before a step")
        t, numbers = before.step + 1, dict(before.numbers)
        lr_max = max(_rate(group, t), numbers.get("lr_max", 0.0))
        weight_sum = numbers.get("weight_sum", 0.0) + _weight(group, t, lr_max)
        return Progress(t, before.untouched, (("weight_sum", weight_sum), ("lr_max", lr_max)))

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        (beta1, beta2), t, ((_, weight_sum), (_, lr_max)) = group["betas"], now.step, now.numbers
        share = _weight(group, t, lr_max) / weight_sum if weight_sum else 0.0
        lr, eps, decay = _rate(group, t), group["eps"], group["weight_decay"]
        first_step = "z" in now.untouched
        return schedule_free_scalars(lr, beta1, beta2, eps, decay, t, share, first_step)

    def _switch(self, training: bool) -> Self:
        """Each weight moves along the line through z: a step of SGD with z as its gradient."""
        refuse_reading("the optimizer's mode")
        self._refuse_while_averaged("train() or eval()")
        entries, groups = self._entries(), self._current_settings()
        entries = [
            entry
            for entry in entries
            if groups[entry.group]["train_mode"] != training and "z" in entry.visible_state()
        ]
        backend, weights = backend_behind(self.compute), weights_of(entries)
        z = [operand_of(codes_and_scales(entry.arrays["z"])[0]) for entry in entries]
        for entry, memory, own in zip(entries, weights, z, strict=True):
            check_weights(backend, memory, entry.label)
            check_shape(own, memory, f"z of {entry.label}")
        masks = [None if entry.mask is None else operand_of(entry.mask) for entry in entries]
        operands = [z, masks, weights, *[[None] * len(entries)] * 2]
        flags = [TensorFlags(entry.group) for entry in entries]
        shares = [1 - (g["betas"][0] if training else 1 / g["betas"][0]) for g in groups]
        rows = [toward_gradient(share) for share in shares]
        with held:
            if entries:
                update = Update(
                    Step(backend, _sgd_rule.SGD, flags), backend.cache.workspace, operands
                )
                update.run(operands, rows[: entries[-1].group + 1])
            note_changes([entry.data for entry in entries])
            for group in self.param_groups:
                group["train_mode"] = training
        return self


def _rate(group: Settings, t: int) -> float:
    return float(group["lr"] * min(1.0, t / max(1, group["warmup_steps"])))


def _weight(group: Settings, t: int, lr_max: float) -> float:
    return float(t ** group["r"] * lr_max ** group["weight_lr_power"])
