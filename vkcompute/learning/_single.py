"""One update of one tensor, for the direct calls."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from .._backend import Guards, Row, Treatment, one_tensor
from .._checks import flag
from .._compute import Compute
from .._interrupts import held
from .._tape import setting, tape_for
from . import _operands
from ._overlaps import Overlaps
from ._placement import compute_for
from ._updates import AnyRule, check_fit, prepare, record, state_layout


def update_one(
    compute: Compute | None,
    rule: AnyRule,
    weights: Any,
    gradients: Any,
    states: Mapping[str, Any],
    row: Row,
    clear_grad: Any,
    structure: tuple[Any, ...] = (),
) -> Any:
    """`states` has each of the rule's states by the caller's name for it, None if it is off.

    Returns the weights and the states that are on, or the weights alone if there is none.
    """
    cleared = flag("clear_grad", clear_grad)
    given = {"weights": weights} | {name: s for name, s in states.items() if s is not None}
    values, labels = list(given.values()), list(given)
    targets = _operands.weight_memories(values, labels)
    (gradient,) = _operands.gradient_memories([gradients], ["the weights"])
    compute = compute or compute_for([*values, gradients], [targets[0].dtype], None)
    backend = compute._open_backend()

    _operands.check_weights(backend, targets[0], "weights")
    _operands.check_gradient(backend, gradient, targets[0], "the weights", cleared)
    check_fit(rule, targets[0].shape, "weights")
    memories = dict(zip(labels, targets, strict=True))
    shapes, dtype = state_layout(rule, targets[0])
    possible = {
        name: shape for name, shape in zip(states, shapes, strict=True) if shape is not None
    }
    if len(possible) < len(states) and possible.keys() != memories.keys() - {"weights"}:
        wanted = " and ".join(f"{name} of shape {shape}" for name, shape in possible.items())
        raise TypeError(f"weights of shape {targets[0].shape} take {wanted}, and no other state")
    for name in labels[1:]:
        _operands.check_state(backend, memories[name], possible[name], dtype, name)
    if Overlaps().endangered_gradients(targets, labels, [gradient], [cleared]):
        gradient = _operands.set_aside(backend, gradient)

    operands = one_tensor(gradient, targets[0], *map(memories.get, states))
    if (tape := tape_for(backend)) is not None:
        _operands.check_capturable([gradient, *targets])
    with setting(tape=None):
        update = prepare(compute, rule, operands, [Treatment(0, cleared)], Guards(), [structure])
    with held:
        if tape is None:
            update.run(operands, [row])
        else:
            tape.before.append(partial(record(tape, rule, update, operands).feed, [row]))
        _operands.note_changes([*values, gradients] if cleared else values)
    return tuple(values) if len(values) > 1 else weights


def required(**states: Any) -> dict[str, Any]:
    for name, state in states.items():
        if state is None:
            raise TypeError(f"{name} must be an array, not None; start from zeros")
    return states
