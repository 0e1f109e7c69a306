"""One step: from settings and gradients to a run of the prepared update."""

from __future__ import annotations

from math import inf, sqrt
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend import Backend, Guards, Memory, Shared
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
        self._version = -1
        self._entries: list[Entry] = []
        self._labels: list[str] = []
        self._groups: list[Settings] = []
        self._switches: list[Switches] = []
        self._layouts: list[object] = []
        self._all_on_device = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, ()

    def step(
        self, optimizer: Optimizer, groups: list[Settings], entries: list[Entry], given: list[Any]
    ) -> None:
        backend = optimizer._compute._backend
        if entries != self._entries or optimizer._parameters.version != self._version:
            self._plan, self._labels = None, [entry.label for entry in entries]
            self._entries, self._version = entries, optimizer._parameters.version
        if groups != self._groups:
            switches = [_switches(optimizer, group) for group in groups]
            self._plan = self._plan if switches == self._switches else None
            self._switches, self._groups = switches, groups
        switches, labels = self._switches, self._labels
        values = [e.parameter if e.is_array else e.parameter.data for e in entries]
        weights = _operands.weight_memories(values, labels)
        gradients = _operands.gradient_memories(given, labels)

        layouts, to_clear = _operands.layouts(weights + gradients), []
        plan = self._plan
        # A device array's layout includes its address, so it cannot have come to overlap another.
        if plan is None or not self._all_on_device or layouts != self._layouts:
            plan = None
            to_clear = self._set_aside_endangered(backend, weights, gradients, layouts)
            if self._plan is None or layouts != self._layouts:
                self._plan = None  # Its memory is free for the next one.
                self._layouts = layouts
                self._all_on_device = not any(
                    isinstance(m, np.ndarray) for m in weights + gradients
                )
                self._plan = Plan(
                    optimizer._compute, optimizer._rule, switches, entries, weights, gradients
                )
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
            for gradient in to_clear:
                with held_firmly:
                    clear(backend, gradient)

    def _set_aside_endangered(
        self,
        backend: Backend,
        weights: list[Memory],
        gradients: list[Memory],
        layouts: list[object],
    ) -> list[Memory]:
        """Puts copies in their places, and returns those originals that have to be cleared."""
        cleared = [self._switches[entry.group].clear_grad for entry in self._entries]
        to_clear = []
        for i in self._overlaps.endangered_gradients(weights, self._labels, gradients, cleared):
            _operands.check_gradient(backend, gradients[i], weights[i], self._labels[i], cleared[i])
            if cleared[i]:
                to_clear.append(gradients[i])
            gradients[i] = set_aside(backend, gradients[i])
            (layouts[len(weights) + i],) = _operands.layouts([gradients[i]])
        return to_clear
