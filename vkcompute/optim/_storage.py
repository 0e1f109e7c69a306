"""The shape and type of each state, and the making and converting of those that a step lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._array import Array
from .._backend import Memory, Shape
from .._dtypes import DType, maths_dtype
from ..learning._packed import StateArray, codes_and_scales, storage_dtype, zeroed_states
from ..learning._updates import state_layout
from ._state import Entry

if TYPE_CHECKING:
    from ._optimizer import Optimizer
    from ._plan import Switches

AVERAGE = "average"
Form = tuple[Shape, DType]


def state_forms(optimizer: Optimizer, weights: Memory, state_dtype: str) -> dict[str, Form]:
    """Of every state that such weights can have, and of their average."""
    rule = optimizer._rule
    shapes, full = state_layout(rule, weights)
    forms: dict[str, Form] = {AVERAGE: (weights.shape, maths_dtype(weights.dtype))}
    for (name, _), kind, shape in zip(optimizer._states, rule.states, shapes, strict=True):
        if shape is not None:
            forms[name] = shape, storage_dtype(kind, state_dtype, shape, full)
    return forms


def form_of(state: StateArray) -> Form:
    return state.shape, codes_and_scales(state)[0].dtype


def new_states(
    optimizer: Optimizer,
    switches: Sequence[Switches],
    entries: Sequence[Entry],
    weights: Sequence[Memory],
) -> list[dict[str, StateArray]]:
    """For each entry, the states that it lacks, and converted copies of those in another type."""
    missing: dict[tuple[int, str], Form] = {}
    for index, (entry, memory) in enumerate(zip(entries, weights, strict=True)):
        group = switches[entry.group]
        forms = state_forms(optimizer, memory, group.state_dtype)
        for name, state in entry.arrays.items():
            _check(state, forms.get(name), memory, f"{name} of {entry.label}", optimizer)
        for name, form in forms.items():
            old = entry.arrays.get(name)
            if name in group.arrays and (old is None or form_of(old) != form):
                missing[index, name] = form

    compute = optimizer._compute
    created: list[dict[str, StateArray]] = [{} for _ in entries]
    by_value = defaultdict(list)
    for (index, name), state in zip(
        missing, zeroed_states(compute, [*missing.values()]), strict=True
    ):
        created[index][name], entry = state, entries[index]
        value = switches[entry.group].initial_value
        if name in entry.arrays:
            state._write_parts(part for _, part in entry.arrays[name]._parts())
        elif value and isinstance(state, Array):
            by_value[value].append(state._memory)
        elif value:
            state.write(value)
    for value, alike in by_value.items():
        compute._backend.fill(alike, value)
    for entry, new in zip(entries, created, strict=True):
        # The rule starts these from the weights itself, but not where they are frozen.
        for name in optimizer._starting_as_weights if entry.mask is not None else ():
            if name not in entry.visible_state():
                (entry.arrays | new)[name].write(entry.data)
    return created


def _check(
    state: StateArray, form: Form | None, weights: Memory, label: str, optimizer: Optimizer
) -> None:
    if form is None or state.shape != form[0]:
        raise ValueError(f"{label} has shape {state.shape}, and the weights have {weights.shape}")
    if codes_and_scales(state)[0]._compute._backend is not optimizer._compute._backend:
        raise ValueError(f"{label} is on another device")
