"""A step prepared for one set of tensors. It serves for as long as their layout stays the same."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .._array import Array
from .._backend import Guards, Memory, Operands, Rule, Treatment
from .._compute import Compute
from .._dtypes import maths_dtype
from .._interrupts import held
from ..learning._operands import check_gradient, check_shape, check_state, check_weights
from ._settings import refuse_disagreement
from ._state import Clock, Entry, Progress


class Switches(NamedTuple):
    """The settings of a group that decide which work is done, rather than its numbers."""

    arrays: tuple[str | None, ...]  # the average and the rule's states, None where off
    initial_value: float  # of the rule's states
    clear_grad: bool
    guards: Guards


class Plan:
    """Making one checks everything, and changes nothing that a caller can see."""

    def __init__(
        self,
        compute: Compute,
        rule: Rule,
        switches: Sequence[Switches],
        entries: Sequence[Entry],
        weights: Sequence[Memory],
        gradients: Sequence[Memory],
    ) -> None:
        backend = compute._backend
        self.switches = switches
        self.guards = _all_guards(switches)
        self.clears_gradients = any(group.clear_grad for group in switches)
        for entry, memory, gradient in zip(entries, weights, gradients, strict=True):
            check_weights(backend, memory, entry.label)
            check_gradient(backend, gradient, memory, entry.label, switches[entry.group].clear_grad)
            for name, state in entry.arrays.items():
                check_state(backend, state._memory, memory, f"{name} of {entry.label}")
            if entry.mask is not None:
                check_shape(entry.mask._memory, memory, f"the mask of {entry.label}")

        created = _missing_arrays(compute, switches, entries, weights)
        arrays = [entry.arrays | new for entry, new in zip(entries, created, strict=True)]
        by_tensor = [
            [name and own[name]._memory for name in switches[entry.group].arrays]
            for entry, own in zip(entries, arrays, strict=True)
        ]
        self._arrays = list(zip(*by_tensor, strict=True))
        self._masks = [None if entry.mask is None else entry.mask._memory for entry in entries]

        # Parameters of one group that have come equally far share a row of scalars.
        rows: dict[tuple[int, Progress], int] = {}
        treatments = []
        for entry, new in zip(entries, created, strict=True):
            progress = entry.clock.progress
            if new:
                progress = progress._replace(untouched=progress.untouched.union(new))
            row = rows.setdefault((entry.group, progress), len(rows))
            treatments.append(Treatment(row, switches[entry.group].clear_grad))
        operands = self.operands(weights, gradients)
        self.update = backend.prepare(rule, operands, treatments, self.guards)

        members: list[list[Entry]] = [[] for _ in rows]
        for entry, treatment in zip(entries, treatments, strict=True):
            members[treatment.row].append(entry)
        self.cohorts = [
            (group, _clock_for(cohort, progress))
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


def _clock_for(cohort: Sequence[Entry], progress: Progress) -> Clock:
    """The one that they have, if it is theirs alone. A captured step may be using it."""
    clock = cohort[0].clock
    shared = clock.members == len(cohort) and all(entry.clock is clock for entry in cohort)
    return clock if shared and clock.progress == progress else Clock(progress, len(cohort))


def _all_guards(switches: Sequence[Switches]) -> Guards:
    refuse_disagreement(group.guards.skip_nonfinite for group in switches)
    return Guards(*map(any, zip(*(group.guards for group in switches), strict=True)))


def _missing_arrays(
    compute: Compute,
    switches: Sequence[Switches],
    entries: Sequence[Entry],
    weights: Sequence[Memory],
) -> list[dict[str, Array]]:
    """Allocated together, so that they share blocks and one dispatch reaches them all."""
    missing = [
        (index, name)
        for index, entry in enumerate(entries)
        for name in switches[entry.group].arrays
        if name is not None and name not in entry.arrays
    ]
    memories = compute._backend.zeros(
        [(weights[index].shape, maths_dtype(weights[index].dtype)) for index, _ in missing]
    )
    created: list[dict[str, Array]] = [{} for _ in entries]
    by_value = defaultdict(list)
    for (index, name), memory in zip(missing, memories, strict=True):
        created[index][name] = Array(compute, memory)
        by_value[switches[entries[index].group].initial_value].append(memory)
    for value, alike in by_value.items():
        if value:
            compute._backend.fill(alike, value)
    return created
