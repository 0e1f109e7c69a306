"""What the direct calls share: the checks of their arguments, and one update of one tensor."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, cast

from .._array.array import Array, tensor_of
from .._array.compute import Compute, backend_behind
from .._array.modes import mode
from .._base.checks import below_one, flag, non_negative
from .._base.interrupts import held, interruptible
from .._engine.backend import Backend
from .._kernels.update.rule import (
    Clipping,
    Columns,
    CommonScalars,
    Hyperparameters,
    TensorFlags,
    one_tensor,
)
from . import operands
from .update import NO_CLIPPING, AnyRule, Update, check_fit, state_layout

AnyArray = Any  # a NumPy or device array
_NO_DECAY = CommonScalars()


class DirectCalls:
    def __init__(self, compute: Compute | None) -> None:
        self.compute = compute  # With None, a call runs where its arrays are.

    def _update(
        self,
        rule: AnyRule,
        weights: AnyArray,
        gradients: AnyArray,
        states: Mapping[str, AnyArray],
        row: Hyperparameters,
        clear_grad: Any,
        optional: Collection[str] = (),
        structure: tuple[Any, ...] = (),
    ) -> Any:
        """`states` has each of the rule's states by the caller's name for it, None if it is off.

        Returns the weights and the states that are on, or the weights alone if there is none.
        """
        clears, updated = flag("clear_grad", clear_grad), {"weights": weights}
        for name, state in states.items():
            if state is not None:
                updated[name] = state
            elif name not in optional:
                raise TypeError(f"{name} must be an array, not None; start from zeros")
        given = gradients, None, weights, None, *states.values()  # in the order of the columns
        with held:
            if not self._repeat(rule, given, row, clears, structure):
                self._check_and_run(rule, given, updated, [*states], row, clears, structure)
            operands.note_changes([*updated.values(), gradients] if clears else updated.values())
        return (*updated.values(),) if len(updated) > 1 else weights

    def _repeat(
        self, rule: AnyRule, given: Sequence[Any], row: Any, clears: bool, structure: Any
    ) -> bool:
        """Repeats the last such call unchecked, if its arrays lay where these do. Else False."""
        if mode.capture is not None:
            return False
        layouts: list[object] = []
        addresses: list[Any] = []
        for x in given:
            if type(x) is Array and (tensor := tensor_of(x)).whole:
                layouts.append(tensor.layout)
                addresses.append(getattr(tensor.storage.memory, "addresses", None))
            elif x is None and layouts:  # The gradient, which comes first, cannot be off.
                layouts.append(None)
            else:
                return False
        backend = backend_behind(self.compute) if self.compute else tensor.storage.backend
        update = backend.cache.find((rule, layouts, clears, NO_CLIPPING, structure, mode.autocast))
        return update is not None and update.repeat(addresses, [row])

    def _check_and_run(
        self,
        rule: AnyRule,
        given: Sequence[Any],
        updated: Mapping[str, Any],
        names: Sequence[str],
        row: Hyperparameters,
        clears: bool,
        structure: Any,
    ) -> None:
        values, labels = [*updated.values()], [*updated]
        targets = operands.weight_operands(values, labels)
        (gradient,), weights = operands.gradient_operands(given[:1], ["the weights"]), targets[0]
        compute = self.compute or operands.compute_for([*values, given[0]], [weights.dtype], None)
        backend = backend_behind(compute)
        states = dict.fromkeys(names) | dict(zip(labels[1:], targets[1:], strict=True))

        def check() -> None:
            operands.check_weights(backend, weights, "weights")
            operands.check_gradient(backend, gradient, weights, "the weights", clears)
            check_fit(rule, weights.shape, "weights")
            _check_states(backend, rule, weights, states)

        if not operands.plainly_apart([*targets, gradient]):
            check()
            if operands.Overlaps().aliased_gradients(targets, labels, [gradient], [clears]):
                gradient = operands.set_aside(backend, gradient)
        columns = one_tensor(gradient, weights, *states.values())
        find = partial(cached_update, backend, rule, columns, clears, NO_CLIPPING, structure, check)
        interruptible(find).run(columns, [row])  # Compiling can take a while.


def cached_update(
    backend: Backend,
    rule: AnyRule,
    columns: Columns,
    clears: bool,
    clipping: Clipping = NO_CLIPPING,
    structure: tuple[Any, ...] = (),
    check: Callable[[], None] = lambda: None,
) -> Update:
    """For one tensor, from the device's own cache. Layouts that have passed `check` skip it."""
    cache, given = backend.cache, [*chain(*columns)]
    key = rule, operands.layouts(backend, given), clears, clipping, structure, mode.autocast
    if backend.current_trace() is not None:
        operands.check_capturable(given)
    if (update := cache.find(key)) is None:
        check()
        flags = [TensorFlags(0, clears)]
        make = partial(Update, backend, cache.workspace, rule, flags, clipping, [structure])
        update = cache.add(key, make)
        if cache.workspace is None:
            update.prepare(columns)
    return cast(Update, update)


def _check_states(backend: Backend, rule: AnyRule, weights: Any, states: Mapping[str, Any]) -> None:
    shapes, dtype = state_layout(rule, weights)
    possible = {name: s for name, s in zip(states, shapes, strict=True) if s is not None}
    given = {name: state for name, state in states.items() if state is not None}
    # Where the weights' shape decides which states there are, none of those is optional.
    if None in shapes and given.keys() != possible.keys():
        wanted = " and ".join(f"{name} of shape {shape}" for name, shape in possible.items())
        raise TypeError(f"weights of shape {weights.shape} take {wanted}, and no other state")
    for name, state in given.items():
        operands.check_device(backend, state, name)
        if state.shape != (shape := possible[name]):
            raise ValueError(
                f"{name} has shape {state.shape}; for these weights it must be {shape}"
            )
        if state.dtype != dtype:
            raise TypeError(f"{name} is {state.dtype}; for these weights it must be {dtype}")
        operands.check_writable(state, name)


def with_decay(weight_decay: float, lr: float = 0.0, decoupled: bool = False) -> CommonScalars:
    """L2 adds λw to the gradient, and decoupled decay multiplies w by 1 − lr·λ."""
    weight_decay = non_negative("weight_decay", weight_decay)
    if flag("decoupled_weight_decay", decoupled):
        return CommonScalars(shrink=1 - lr * weight_decay)
    return CommonScalars(l2=weight_decay) if weight_decay else _NO_DECAY


checked_rate = partial(non_negative, "learning_rate")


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
