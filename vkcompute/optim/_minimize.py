"""`Optimizer.minimize`: a backward pass in which each gradient is applied, and then freed."""

from typing import Any

from .._array.array import Array
from .._array.backward import EarlyGradients
from .._array.compute import backend_behind
from .._array.modes import no_grad
from .._base.interrupts import held_firmly
from ..learning._operands import check_gradient, check_weights, gradient_operands
from ..learning._sparse import as_sparse
from ._captured import begin_step
from ._core import OptimizerCore
from ._outside_steps import weights_of
from ._prepared import check_sparsity
from ._settings import Settings
from ._state import Entry
from ._step import Steppers

# Smaller gradients, such as those of biases, wait for others to share a dispatch with.
_LEAST_ELEMENTS = 2**16
_NEED_ALL_GRADIENTS = {
    "max_grad_norm": "use max_tensor_grad_norm, or ",
    "skip_nonfinite": "",
}


def minimize(optimizer: OptimizerCore, steppers: Steppers, loss: Any) -> None:
    if not isinstance(loss, Array):
        raise TypeError(f"minimize takes the loss as a device array, not {type(loss).__name__}")
    optimizer._refuse_while_averaged("minimize()")
    optimizer._refresh()
    backward = EarlyGradients(loss)
    step = begin_step(optimizer, may_clear=False)  # The rest of the pass may share a gradient.
    entries = _checked_entries(optimizer, step.groups, backward)
    waiting: dict[Entry, Any] = {}

    def apply_waiting() -> None:
        steppers.for_next_part(step).apply(step, [*waiting], [*waiting.values()], is_last=False)
        for entry in waiting:
            entry.parameter.grad = None
        waiting.clear()

    # Half a step cannot be taken back, so Ctrl-C waits. After an error, what was applied counts.
    with held_firmly, no_grad():
        try:
            for leaf in backward.accumulate():
                if (entry := entries.pop(id(leaf), None)) is not None:
                    waiting[entry] = leaf.grad
                    if sum(own.data.size for own in waiting) >= _LEAST_ELEMENTS:
                        apply_waiting()
            waiting |= {
                e: e.parameter.grad for e in entries.values() if e.parameter.grad is not None
            }
            if waiting:
                apply_waiting()
        except BaseException:
            if step.part_count:
                step.finish()
            raise
        step.finish()


def _checked_entries(
    optimizer: OptimizerCore, groups: list[Settings], backward: EarlyGradients
) -> dict[int, Entry]:
    """Those that have or will get a gradient, by their parameter's id."""
    for option, advice in _NEED_ALL_GRADIENTS.items():
        if any(group[option] for group in groups):
            raise ValueError(
                f"{option} needs all the gradients before any is applied, so minimize() cannot "
                f"take it; {advice}call backward() and step()"
            )
    backend, found = backend_behind(optimizer.compute), {}
    entries = optimizer._parameters.entries
    for entry, weights in zip(entries, weights_of(entries), strict=True):
        key, old = id(entry.parameter), getattr(entry.parameter, "grad", None)
        kinds = [backward.is_sparse[key]] if key in backward.is_sparse else []
        kinds += [] if old is None else [as_sparse(old) is not None]
        if not kinds:
            continue
        check_weights(backend, weights, entry.label)
        check_sparsity(optimizer, groups[entry.group], entry, all(kinds))
        optimizer._advance(groups[entry.group], entry.clock.progress)  # It may refuse.
        if old is not None and not kinds[-1]:
            (gradient,) = gradient_operands([old], [entry.label])
            check_gradient(backend, gradient, weights, entry.label, False)
        found[key] = entry
    return found
