"""One step: from settings and gradients to a run of the prepared update."""

from __future__ import annotations

from math import inf, sqrt
from typing import TYPE_CHECKING, Any

from .._backend import Guards, Shared
from .._interrupts import held, held_firmly
from ..learning import _operands
from ..learning._overlaps import Overlaps, clear, set_aside
from ..learning._rules import decay
from ._plan import Plan, Switches
from ._settings import Settings
from ._state import Entry, Progress

if TYPE_CHECKING:
    from ._optimizer import Optimizer

AVERAGE = "average"


def _switches(optimizer: Optimizer, group: Settings) -> Switches:
    states = [name if not switch or group[switch] else None for name, switch in optimizer._states]
    return Switches(
        (None if group["ema_decay"] is None else AVERAGE, *states),
        group.get("initial_accumulator_value", 0.0),
        group["clear_grad"],
        Guards(
            group["max_grad_norm"] is not None,
            group["max_tensor_grad_norm"] is not None,
            group["max_grad_value"] is not None,
            group["skip_nonfinite"],
        ),
    )


def _around(group: Settings, now: Progress) -> Shared:
    ema_decay = group["ema_decay"] or 0.0
    if group["ema_warmup"]:
        ema_decay = min(ema_decay, (1 + now.step) / (10 + now.step))
    return Shared(
        (-1 if group["maximize"] else 1) / (group["grad_scale"] or 1),
        *decay(group["lr"], group["weight_decay"], group.get("decoupled_weight_decay", False)),
        sqrt(group["max_grad_norm"] or inf),
        sqrt(group["max_tensor_grad_norm"] or inf),
        group["max_grad_value"] or inf,
        1 - ema_decay,
        float(AVERAGE in now.untouched),
    )


class Stepper:
    """Holds only what can be made again: the plan, and what it was made for."""

    def __init__(self) -> None:
        self._overlaps = Overlaps()
        self._plan: Plan | None = None
        self._key: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, ()

    def step(
        self, optimizer: Optimizer, groups: list[Settings], entries: list[Entry], given: list[Any]
    ) -> None:
        compute = optimizer._compute
        backend = compute._backend
        labels = [entry.label for entry in entries]
        values = [e.parameter if e.is_array else e.parameter.data for e in entries]
        weights = _operands.weight_memories(values, labels)
        gradients = _operands.gradient_memories(given, labels)
        switches = [_switches(optimizer, group) for group in groups]
        cleared = [switches[entry.group].clear_grad for entry in entries]
        to_clear = []
        for i in self._overlaps.endangered_gradients(weights, labels, gradients, cleared):
            _operands.check_gradient(backend, gradients[i], weights[i], labels[i], cleared[i])
            if cleared[i]:
                to_clear.append(gradients[i])
            gradients[i] = set_aside(backend, gradients[i])

        layouts = _operands.layouts(weights + gradients)
        key = (optimizer._parameters.version, switches, entries, layouts)
        if self._plan is None or key != self._key:
            self._plan = self._key = None  # Its memory is free for the next one.
            self._plan = Plan(compute, optimizer._rule, switches, entries, weights, gradients)
            self._key = key
        plan = self._plan

        rows, advances = [], []
        for index, clock in plan.cohorts:
            group = groups[index]
            now = optimizer._advance(group, clock.progress)
            rows.append((_around(group, now), optimizer._scalars(group, now)))
            if now.untouched:
                now = now._replace(untouched=now.untouched.difference(switches[index].arrays))
            advances.append((clock, now))
        with held:
            read_norm = plan.update.run(plan.operands(weights, gradients), rows)
            optimizer._timeline.record(advances, read_norm, plan.guards.skip_nonfinite)
            with held_firmly:
                for gradient in to_clear:
                    clear(backend, gradient)
