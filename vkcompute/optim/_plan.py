"""A step prepared for one set of tensors. It serves for as long as their layout stays the same."""

from collections.abc import Sequence
from typing import NamedTuple

from .._array import Array
from .._backend import Memory, Operands, Rule, Treatment
from .._compute import Compute
from .._dtypes import maths_dtype
from ..learning._operands import check_gradient, check_state, check_weights
from ._state import Clock, Entry, Progress


class Switches(NamedTuple):
    """The settings of a group that decide which work is done, rather than its numbers."""

    states: tuple[str | None, ...]
    clear_grad: bool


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
        for entry, memory, gradient in zip(entries, weights, gradients, strict=True):
            check_weights(backend, memory, entry.label)
            check_gradient(backend, gradient, memory, entry.label, switches[entry.group].clear_grad)
            for name, state in entry.arrays.items():
                check_state(backend, state._memory, memory, f"{name} of {entry.label}")

        created = _missing_states(compute, switches, entries, weights)
        arrays = [entry.arrays | new for entry, new in zip(entries, created, strict=True)]
        by_tensor = [
            [name and held[name]._memory for name in switches[entry.group].states]
            for entry, held in zip(entries, arrays, strict=True)
        ]
        self.states = list(zip(*by_tensor, strict=True))

        # Parameters of one group that have come equally far share a row of scalars.
        rows: dict[tuple[int, Progress], int] = {}
        treatments = []
        for entry, new in zip(entries, created, strict=True):
            progress = entry.clock.progress
            if new:
                progress = progress._replace(untouched=progress.untouched.union(new))
            row = rows.setdefault((entry.group, progress), len(rows))
            treatments.append(Treatment(row, switches[entry.group].clear_grad))
        self.update = backend.prepare(rule, Operands(weights, gradients, self.states), treatments)

        self.cohorts = [(group, Clock(progress)) for group, progress in rows]
        for entry, held, treatment in zip(entries, arrays, treatments, strict=True):
            entry.arrays, entry.clock = held, self.cohorts[treatment.row][1]


def _missing_states(
    compute: Compute,
    switches: Sequence[Switches],
    entries: Sequence[Entry],
    weights: Sequence[Memory],
) -> list[dict[str, Array]]:
    """Allocated together, so that they share blocks and one dispatch reaches them all."""
    missing = [
        (index, name)
        for index, entry in enumerate(entries)
        for name in switches[entry.group].states
        if name is not None and name not in entry.arrays
    ]
    memories = compute._backend.zeros(
        [(weights[index].shape, maths_dtype(weights[index].dtype)) for index, _ in missing]
    )
    created: list[dict[str, Array]] = [{} for _ in entries]
    for (index, name), memory in zip(missing, memories, strict=True):
        created[index][name] = Array(compute, memory)
    return created
