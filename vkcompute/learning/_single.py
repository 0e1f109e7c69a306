"""One update of one tensor, for the direct calls."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from .._backend import Guards, Row, Rule, Treatment
from .._checks import flag
from .._compute import Compute
from .._interrupts import held
from .._tape import setting, tape_for
from . import _operands
from ._overlaps import Overlaps, set_aside
from ._placement import compute_for


def update_one(
    compute: Compute | None,
    rule: Rule,
    weights: Any,
    gradients: Any,
    states: Mapping[str, Any],
    row: Row,
    clear_grad: Any,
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
    for state, label in zip(targets[1:], labels[1:], strict=True):
        _operands.check_state(backend, state, targets[0], label)
    if Overlaps().endangered_gradients(targets, labels, [gradient], [cleared]):
        gradient = set_aside(backend, gradient)

    memories = dict(zip(labels, targets, strict=True))
    operands = [[gradient], [None], [targets[0]], [None], *([memories.get(n)] for n in states)]
    if (tape := tape_for(backend)) is not None:
        _operands.check_capturable([gradient, *targets])
    with setting(tape=None):
        update = backend.prepare(rule, operands, [Treatment(0, cleared)], Guards())
    with held:
        if tape is None:
            update.run(operands, [row])
        else:
            tape.before.append(partial(tape.capture.add_update(update, operands).feed, [row]))
        _operands.note_changes([*values, gradients] if cleared else values)
    return tuple(values) if len(values) > 1 else weights


def required(**states: Any) -> dict[str, Any]:
    for name, state in states.items():
        if state is None:
            raise TypeError(f"{name} must be an array, not None; start from zeros")
    return states
