"""One step: from settings and gradients to a run of the prepared update."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend import Backend, Memory
from .._interrupts import held, held_firmly
from .._tape import setting, tape_for
from ..learning import _operands
from ..learning._overlaps import Overlaps
from ._captured import CapturedStep
from ._plan import Plan, Switches
from ._rows import next_rows, switches_of
from ._settings import Settings
from ._state import Entry

if TYPE_CHECKING:
    from ._optimizer import Optimizer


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
        tape = tape_for(backend)
        if entries != self._entries or optimizer._parameters.version != self._version:
            self._plan, self._labels = None, [entry.label for entry in entries]
            self._entries, self._version = entries, optimizer._parameters.version
        if groups != self._groups:
            switches = [switches_of(optimizer, group) for group in groups]
            self._plan = self._plan if switches == self._switches else None
            self._switches, self._groups = switches, groups
        values = [e.parameter if e.is_array else e.parameter.data for e in entries]
        weights = _operands.weight_memories(values, self._labels)
        gradients = _operands.gradient_memories(given, self._labels)
        if tape is not None:
            _operands.check_capturable(weights + gradients)

        layouts, to_clear = _operands.layouts(weights + gradients), []
        plan = self._plan
        # A device array's layout includes its address, so it cannot have come to overlap another.
        if plan is None or not self._all_on_device or layouts != self._layouts:
            plan = None
            to_clear = self._set_aside_endangered(backend, weights, gradients, layouts)
            plan = self._plan_for(optimizer, weights, gradients, layouts)

        operands = plan.operands(weights, gradients)
        with held:
            if tape is None:
                rows, advances = next_rows(optimizer, plan, groups)
                read_norm = plan.update.run(operands, rows)
                optimizer._timeline.record(advances, read_norm, plan.guards.skip_nonfinite)
            else:
                CapturedStep(tape, optimizer, plan, operands, groups)
            _operands.note_changes(values + given if plan.clears_gradients else values)
            for gradient in to_clear:
                with held_firmly:
                    _operands.clear(backend, gradient)

    def _plan_for(
        self,
        optimizer: Optimizer,
        weights: list[Memory],
        gradients: list[Memory],
        layouts: list[object],
    ) -> Plan:
        if self._plan is None or layouts != self._layouts:
            self._plan = None  # Its memory is free for the next one.
            self._layouts = layouts
            self._all_on_device = not any(isinstance(m, np.ndarray) for m in weights + gradients)
            # New state is zeroed once, not by every replay.
            with setting(tape=None, capturing=False):
                self._plan = Plan(optimizer, self._switches, self._entries, weights, gradients)
        return self._plan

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
            gradients[i] = _operands.set_aside(backend, gradients[i])
            (layouts[len(weights) + i],) = _operands.layouts([gradients[i]])
        return to_clear
