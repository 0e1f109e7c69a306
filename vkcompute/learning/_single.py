"""One update of one tensor, for the direct calls."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from .._backend import Backend, Guards, Memory, Row, Treatment, one_tensor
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
    own = dict.fromkeys(states) | dict(zip(labels[1:], targets[1:], strict=True))
    _check_states(backend, rule, targets[0], own)
    if Overlaps().endangered_gradients(targets, labels, [gradient], [cleared]):
        gradient = _operands.set_aside(backend, gradient)

    operands = one_tensor(gradient, targets[0], *own.values())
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


def _check_states(
    backend: Backend, rule: AnyRule, weights: Memory, states: Mapping[str, Memory]
) -> None:
    shapes, dtype = state_layout(rule, weights)
    possible = {name: s for name, s in zip(states, shapes, strict=True) if s is not None}
    given = [name for name, state in states.items() if state is not None]
    # Where the weights' shape decides which states there are, none of those is optional.
    if None in shapes and given != list(possible):
        wanted = " and ".join(f"{name} of shape {shape}" for name, shape in possible.items())
        raise TypeError(f"weights of shape {weights.shape} take {wanted}, and no other state")
    for name in given:
        _operands.check_state(backend, states[name], possible[name], dtype, name)


def required(**states: Any) -> dict[str, Any]:
    for name, state in states.items():
        if state is None:
            raise TypeError(f"{name} must be an array, not None; start from zeros")
    return states
