"""A step prepared for one set of tensors. It serves for as long as their layout stays the same."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._backend import Guards, Memory, Operands, Treatment
from .._interrupts import held
from ..learning._operands import check_gradient, check_shape, check_weights
from ..learning._packed import StateArray, codes_and_scales
from ..learning._updates import check_fit, prepare
from ._settings import refuse_disagreement
from ._state import Clock, Entry, Progress
from ._storage import new_states

if TYPE_CHECKING:
    from ._optimizer import Optimizer


class Switches(NamedTuple):
    """The settings of a group that decide which work is done, rather than its numbers."""

    arrays: tuple[str | None, ...]  # the average and the rule's states, None where off
    initial_value: float  # of the rule's states
    clear_grad: bool
    guards: Guards
    state_dtype: str
    stochastic_rounding: bool
    seed: int
    structure: tuple[Any, ...]  # of a composite rule


class Plan:
    """Making one checks everything, and changes nothing that a caller can see."""

    def __init__(
        self,
        optimizer: Optimizer,
        switches: Sequence[Switches],
        entries: Sequence[Entry],
        weights: Sequence[Memory],
        gradients: Sequence[Memory],
    ) -> None:
        backend, rule = optimizer._compute._backend, optimizer._rule
        self.switches = switches
        self.guards = _all_guards(switches)
        self.clears_gradients = any(group.clear_grad for group in switches)
        for entry, memory, gradient in zip(entries, weights, gradients, strict=True):
            check_weights(backend, memory, entry.label)
            check_gradient(backend, gradient, memory, entry.label, switches[entry.group].clear_grad)
            check_fit(rule, memory.shape, entry.label)
            if entry.mask is not None:
                check_shape(entry.mask._memory, memory, f"the mask of {entry.label}")

        created = new_states(optimizer, switches, entries, weights)
        arrays = [entry.arrays | new for entry, new in zip(entries, created, strict=True)]
        by_tensor = [
            [_memories(own.get(name or "")) for name in switches[entry.group].arrays]
            for entry, own in zip(entries, arrays, strict=True)
        ]
        columns = [[*zip(*column, strict=True)] for column in zip(*by_tensor, strict=True)]
        scales = [column[1] for column in columns[1:]]
        has_scales = any(memory is not None for column in scales for memory in column)
        self._arrays = [column[0] for column in columns] + scales * has_scales
        self._masks = [None if entry.mask is None else entry.mask._memory for entry in entries]

        # Parameters of one group that have come equally far share a row of scalars.
        rows: dict[tuple[int, Progress], int] = {}
        treatments = []
        for entry, new in zip(entries, created, strict=True):
            progress = entry.clock.progress
            if untouched := new.keys() - entry.arrays.keys():
                progress = progress._replace(untouched=progress.untouched | untouched)
            row = rows.setdefault((entry.group, progress), len(rows))
            group = switches[entry.group]
            # By name where there is one, so that a resume in another order is exact too.
            noise = zlib.crc32(f"{group.seed} {entry.label}".encode()) >> 1
            treatments.append(Treatment(row, group.clear_grad, group.stochastic_rounding, noise))
        operands = self.operands(weights, gradients)
        structures = [switches[entry.group].structure for entry in entries]
        self.update = prepare(
            optimizer._compute, rule, operands, treatments, self.guards, structures
        )

        members: list[list[Entry]] = [[] for _ in rows]
        for entry, treatment in zip(entries, treatments, strict=True):
            members[treatment.row].append(entry)
        self.cohorts = [
            (group, Clock(progress, len(cohort)) if any(created) else _clock_for(cohort, progress))
            for (group, progress), cohort in zip(rows, members, strict=True)
        ]
        self._entries = entries
        self._clocks = [self.cohorts[treatment.row][1] for treatment in treatments]
        with held:
            for entry, own, clock in zip(entries, arrays, self._clocks, strict=True):
                entry.arrays, entry.clock = own, clock

    def has_its_clocks(self) -> bool:
        """Whether it is still good, after other plans for the same parameters."""
        return [entry.clock for entry in self._entries] == self._clocks

    def operands(self, weights: Sequence[Memory], gradients: Sequence[Memory]) -> Operands:
        return [gradients, self._masks, weights, *self._arrays]


def _memories(state: StateArray | None) -> tuple[Memory, Memory]:
    codes, scales = (None, None) if state is None else codes_and_scales(state)
    return None if codes is None else codes._memory, None if scales is None else scales._memory


def _clock_for(cohort: Sequence[Entry], progress: Progress) -> Clock:
    """The one that they have, if it is theirs alone. A captured step may be using it."""
    clock = cohort[0].clock
    shared = clock.members == len(cohort) and all(entry.clock is clock for entry in cohort)
    return clock if shared and clock.progress == progress else Clock(progress, len(cohort))


def _all_guards(switches: Sequence[Switches]) -> Guards:
    refuse_disagreement(group.guards.skip_nonfinite for group in switches)
    return Guards(*map(any, zip(*(group.guards for group in switches), strict=True)))
