"""From a group's settings to what an update is told: its switches, and its rows of scalars."""

from __future__ import annotations

from math import inf, sqrt
from typing import TYPE_CHECKING

from .._backend import Guards, Row, Shared
from ..learning._rules import decay
from ._plan import Plan, Switches
from ._settings import Settings
from ._state import Progress
from ._storage import AVERAGE
from ._timeline import Advances

if TYPE_CHECKING:
    from ._optimizer import Optimizer


def guards_of(group: Settings) -> Guards:
    return Guards(
        group["max_grad_norm"] is not None,
        group["max_tensor_grad_norm"] is not None,
        group["max_grad_value"] is not None,
        group["skip_nonfinite"],
    )


def switches_of(optimizer: Optimizer, group: Settings) -> Switches:
    states = [name if not switch or group[switch] else None for name, switch in optimizer._states]
    return Switches(
        (None if group["ema_decay"] is None else AVERAGE, *states),
        group.get("initial_accumulator_value", 0.0),
        group["clear_grad"],
        guards_of(group),
        group["state_dtype"],
        group["stochastic_rounding"],
        group["seed"],
        tuple(group[name] for name in optimizer._structure),
    )


def _decay(optimizer: Optimizer, group: Settings) -> tuple[float, float]:
    if optimizer._decay_kind == "own":
        return 0.0, 1.0
    decoupled = optimizer._decay_kind == "decoupled" or group.get("decoupled_weight_decay", False)
    return decay(group["lr"], group["weight_decay"], decoupled)


def _around(optimizer: Optimizer, group: Settings, now: Progress) -> Shared:
    ema_decay = group["ema_decay"] or 0.0
    if group["ema_warmup"]:
        ema_decay = min(ema_decay, (1 + now.step) / (10 + now.step))
    return Shared(
        (-1 if group["maximize"] else 1) / (group["grad_scale"] or 1),
        *_decay(optimizer, group),
        sqrt(group["max_grad_norm"] or inf),
        sqrt(group["max_tensor_grad_norm"] or inf),
        group["max_grad_value"] or inf,
        1 - ema_decay,
        float(AVERAGE in now.untouched),
        now.step % 2**24,
    )


def next_rows(
    optimizer: Optimizer, plan: Plan, groups: list[Settings]
) -> tuple[list[Row], Advances]:
    """The scalars of the next step, and where each clock will stand after it."""
    rows, advances = [], []
    for index, clock in plan.cohorts:
        group = groups[index]
        now = optimizer._advance(group, clock.progress)
        rows.append((_around(optimizer, group, now), optimizer._scalars(group, now)))
        if now.untouched:
            now = now._replace(untouched=now.untouched.difference(plan.switches[index].arrays))
        advances.append((clock, now))
    return rows, advances
