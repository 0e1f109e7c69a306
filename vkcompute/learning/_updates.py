"""What callers do with a rule, be it elementwise or over whole tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from .._backend import (
    Backend,
    CapturedUpdate,
    Guards,
    Memory,
    Operands,
    Rule,
    Shape,
    Treatment,
    Update,
)
from .._compute import Compute
from .._dtypes import FLOAT32, DType, maths_dtype
from .._errors import Error
from .._lazy import LazyModule
from .._tape import Tape
from ._directions import Composite

if TYPE_CHECKING:
    from . import _composite
else:
    _composite = LazyModule("learning._composite")

AnyRule = Rule | Composite


def check_rule(backend: Backend, rule: AnyRule) -> None:
    if backend.name == "cpu" and isinstance(rule, Rule) and rule.function is None:
        raise Error(f"{rule.shader} has no Python rule, so it needs a Vulkan device")


def check_fit(rule: AnyRule, shape: Shape, label: str) -> None:
    if isinstance(rule, Composite) and rule.only_matrices and len(shape) != 2:
        raise ValueError(
            f"Muon takes only matrices, and {label} has shape {shape}; give it to AdamW"
        )


def state_layout(rule: AnyRule, weights: Memory) -> tuple[Sequence[Shape | None], DType]:
    """Each state's shape, None for one that such weights lack, and their type at full precision."""
    alike = [weights.shape] * len(rule.states)
    if isinstance(rule, Rule):
        return alike, maths_dtype(weights.dtype)
    return rule.state_shapes(weights.shape) if rule.state_shapes else alike, FLOAT32


def prepare(
    compute: Compute,
    rule: AnyRule,
    operands: Operands,
    treatments: Sequence[Treatment],
    guards: Guards,
    structures: Sequence[tuple[Any, ...]],
) -> Update:
    """`structures` has, for each tensor, the settings that decide a composite rule's work."""
    if isinstance(rule, Rule):
        return compute._backend.prepare(rule, operands, treatments, guards)
    return _composite.CompositeUpdate(compute, rule, operands, treatments, guards, structures)


def record(tape: Tape, rule: AnyRule, update: Update, operands: Operands) -> CapturedUpdate:
    """Adds what `prepare` made to a capture."""
    if isinstance(rule, Rule):
        return tape.capture.add_update(update, operands)
    return cast(_composite.CompositeUpdate, update).record(operands)
