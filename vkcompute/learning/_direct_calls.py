"""What the direct calls share: the checks of their arguments, and one update of one tensor."""

from collections.abc import Mapping
from typing import Any

from .._array.compute import Compute, backend_behind
from .._base.checks import below_one, flag, non_negative
from .._base.interrupts import held
from .._engine.backend import Backend
from .._kernels.update.rule import CommonScalars, Hyperparameters, TensorFlags, one_tensor
from ._operands import (
    check_gradient,
    check_state,
    check_weights,
    compute_for,
    gradient_operands,
    note_changes,
    set_aside,
    weight_operands,
)
from ._overlaps import Overlaps, plainly_apart
from ._step import AnyRule
from ._update import check_fit, prepared, state_layout

AnyArray = Any  # a NumPy or device array
Updated = Any  # the arrays that were passed, as each call describes


class DirectCalls:
    def __init__(self, compute: Compute | None) -> None:
        self.compute = compute  # With None, a call runs where its arrays are.


def update_one(
    compute: Compute | None,
    rule: AnyRule,
    weights: Any,
    gradients: Any,
    states: Mapping[str, Any],
    row: Hyperparameters,
    clear_grad: Any,
    structure: tuple[Any, ...] = (),
) -> Any:
    """`states` has each of the rule's states by the caller's name for it, None if it is off.

    Returns the weights and the states that are on, or the weights alone if there is none.
    """
    cleared = flag("clear_grad", clear_grad)
    given = {"weights": weights} | {name: s for name, s in states.items() if s is not None}
    values, labels = list(given.values()), list(given)
    targets = weight_operands(values, labels)
    (gradient,) = gradient_operands([gradients], ["the weights"])
    backend = backend_behind(compute or compute_for([*values, gradients], [targets[0].dtype], None))
    own = dict.fromkeys(states) | dict(zip(labels[1:], targets[1:], strict=True))

    def check() -> None:
        check_weights(backend, targets[0], "weights")
        check_gradient(backend, gradient, targets[0], "the weights", cleared)
        check_fit(rule, targets[0].shape, "weights")
        _check_states(backend, rule, targets[0], own)

    if not plainly_apart([*targets, gradient]):
        check()
        if Overlaps().aliased_gradients(targets, labels, [gradient], [cleared]):
            gradient = set_aside(backend, gradient)
    columns = one_tensor(gradient, targets[0], *own.values())
    update = prepared(
        backend, rule, columns, [TensorFlags(0, cleared)], structures=[structure], check=check
    )
    with held:
        update.run(columns, [row])
        note_changes([*values, gradients] if cleared else values)
    return tuple(values) if len(values) > 1 else weights


def _check_states(backend: Backend, rule: AnyRule, weights: Any, states: Mapping[str, Any]) -> None:
    shapes, dtype = state_layout(rule, weights)
    possible = {name: s for name, s in zip(states, shapes, strict=True) if s is not None}
    given = [name for name, state in states.items() if state is not None]
    # Where the weights' shape decides which states there are, none of those is optional.
    if None in shapes and given != list(possible):
        wanted = " and ".join(f"{name} of shape {shape}" for name, shape in possible.items())
        raise TypeError(f"weights of shape {weights.shape} take {wanted}, and no other state")
    for name in given:
        check_state(backend, states[name], possible[name], dtype, name)


def required(**states: Any) -> dict[str, Any]:
    for name, state in states.items():
        if state is None:
            raise TypeError(f"{name} must be an array, not None; start from zeros")
    return states


def decay(lr: float, weight_decay: float, decoupled: bool) -> tuple[float, float]:
    """The scalars l2 and shrink. L2 adds λw to g; decoupled decay multiplies w by 1 − lr·λ."""
    return (0.0, 1 - lr * weight_decay) if decoupled else (weight_decay, 1.0)


def with_decay(weight_decay: float, lr: float = 0.0, decoupled: bool = False) -> CommonScalars:
    weight_decay = non_negative("weight_decay", weight_decay)
    l2, shrink = decay(lr, weight_decay, flag("decoupled_weight_decay", decoupled))
    return CommonScalars(l2=l2, shrink=shrink)


def checked_rate(learning_rate: float) -> float:
    return non_negative("learning_rate", learning_rate)


def adam_settings(
    learning_rate: float, beta1: float, beta2: float, epsilon: float
) -> tuple[float, float, float, float]:
    betas = below_one("beta1", beta1), below_one("beta2", beta2)
    return checked_rate(learning_rate), *betas, non_negative("epsilon", epsilon)


def checked_momentum(momentum: float, buffer: AnyArray | None) -> float:
    momentum = non_negative("momentum", momentum)
    if momentum and buffer is None:
        raise ValueError("momentum needs a momentum_buffer; start it from zeros")
    return momentum
