"""The shape and type of each state, and the making and converting of those that a step lacks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._array.array import Array, backend_of, tensor_of
from .._array.compute import backend_behind
from .._base.dtypes import DType, maths_dtype
from .._base.tensor import Shape
from .._kernels.update.rule import Clipping
from ..learning._packed import (
    StateArray,
    codes_and_scales,
    state_parts,
    storage_dtype,
    write_state_parts,
    zeroed_states,
)
from ..learning._update import state_layout
from ._core import OptimizerCore
from ._state import AVERAGE, Entry

Form = tuple[Shape, DType]


class GroupConfig(NamedTuple):
    """The settings of a group that decide which work is done, rather than its numbers."""

    arrays: tuple[str | None, ...]  # the average and the rule's states, None where off
    initial_value: float  # of the rule's states
    clear_grad: bool
    clipping: Clipping
    state_dtype: str
    stochastic_rounding: bool
    seed: int
    structure: tuple[Any, ...]  # of a composite rule


def state_forms(optimizer: OptimizerCore, weights: Any, state_dtype: str) -> dict[str, Form]:
    """Of every state that such weights can have, and of their average."""
    rule = optimizer._rule
    shapes, full = state_layout(rule, weights)
    forms: dict[str, Form] = {AVERAGE: (weights.shape, maths_dtype(weights.dtype))}
    for (name, _), kind, shape in zip(optimizer._states, rule.states, shapes, strict=False):
        if shape is not None:
            forms[name] = shape, storage_dtype(kind, state_dtype, shape, full)
    return forms


def form_of(state: StateArray) -> Form:
    return state.shape, codes_and_scales(state)[0].dtype


def new_states(
    optimizer: OptimizerCore,
    configs: Sequence[GroupConfig],
    entries: Sequence[Entry],
    weights: Sequence[Any],
) -> list[dict[str, StateArray]]:
    """For each entry, the states that it lacks, and converted copies of those in another type."""
    missing: dict[tuple[int, str], Form] = {}
    for index, (entry, memory) in enumerate(zip(entries, weights, strict=True)):
        group = configs[entry.group]
        forms = state_forms(optimizer, memory, group.state_dtype)
        for name, state in entry.arrays.items():
            _check(state, forms.get(name), memory, f"{name} of {entry.label}", optimizer)
        for name, form in forms.items():
            old = entry.arrays.get(name)
            if name in group.arrays and (old is None or form_of(old) != form):
                missing[index, name] = form

    backend = backend_behind(optimizer.compute)
    created: list[dict[str, StateArray]] = [{} for _ in entries]
    by_value = defaultdict(list)
    for (index, name), state in zip(
        missing, zeroed_states(backend, [*missing.values()]), strict=True
    ):
        created[index][name], entry = state, entries[index]
        value = configs[entry.group].initial_value
        if name in entry.arrays:
            write_state_parts(state, (part for _, part in state_parts(entry.arrays[name])))
        elif value and isinstance(state, Array):
            by_value[value].append(tensor_of(state))
        elif value:
            state.write(value)
    for value, alike in by_value.items():
        backend.fill(alike, value)
    for entry, new in zip(entries, created, strict=True):
        # The rule starts these from the weights itself, but not where they are frozen.
        for name in optimizer._starting_as_weights if entry.mask is not None else ():
            if name not in entry.visible_state():
                (entry.arrays | new)[name].write(entry.data)
    return created


def _check(
    state: StateArray, form: Form | None, weights: Any, label: str, optimizer: OptimizerCore
) -> None:
    if form is None or state.shape != form[0]:
        raise ValueError(f"{label} has shape {state.shape}, and the weights have {weights.shape}")
    if backend_of(codes_and_scales(state)[0]) is not backend_behind(optimizer.compute):
        raise ValueError(f"{label} is on another device")
