"""Rules whose direction depends on a whole tensor, built from elementwise updates and array maths.

A tensor at a time, one elementwise update treats the gradient, the rule computes a direction from
it, and another update moves the weights along that. So every option is served by the same code as
elsewhere, and the scratch memory is that of one tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from .._array.arithmetic import where
from .._array.array import Array, wrap
from .._array.modes import autocast
from .._array.operands import as_row_major
from .._base.dtypes import FLOAT32
from .._base.tensor import Shape, Tensor
from .._engine.backend import Backend
from .._engine.cpu import CPU
from .._kernels.update.ops import ApplyRule
from .._kernels.update.rule import (
    COMMON_SCALARS,
    MASKS,
    STATES,
    WEIGHTS,
    Clipping,
    Columns,
    CommonScalars,
    Hyperparameters,
    Rule,
    StateKind,
    TensorFlags,
    one_tensor,
)
from ._operands import operand_of
from ._sgd_rule import SGD, plain_sgd, toward_gradient

# Gives a step's hyperparameters. It takes the argument of the recording's run.
RowsOf = Callable[[Any], Sequence[Hyperparameters]]


class Composite(NamedTuple):
    scalars: Any  # a NamedTuple with the field `lr`
    direction: "Callable[[WholeTensor], Array]"  # u, for w ← w − lr·u
    states: tuple[StateKind, ...]
    # For weights of a shape, that of each state, or None for one that they do not have.
    state_shapes: Callable[[Shape], tuple[Shape | None, ...]] | None = None
    only_matrices: bool = False


def hyperparameter_table(backend: Backend, scalars: Any, row_count: int, rows_of: RowsOf) -> Tensor:
    def supply(argument: object) -> list[float]:
        return [value for common, own in rows_of(argument) for value in common + own]

    return backend.fed(
        (row_count, COMMON_SCALARS + len(scalars._fields)), backend.scalar_type, supply
    )


class CompositeStep:
    """What the tensors of one step share. `numbers` has each row's scalars, on the device."""

    def __init__(
        self,
        backend: Backend,
        rule: Composite,
        clipping: Clipping,
        norms: Tensor | None,
        rows_of: RowsOf,
        row_count: int,
    ) -> None:
        self.backend, self.rule, self.clipping, self.norms = backend, rule, clipping, norms
        self._rows_of, self._row_count = rows_of, row_count
        self._tables: dict[object, Tensor] = {}
        shape = row_count, len(rule.scalars._fields)
        self.numbers = wrap(
            backend.fed(shape, FLOAT32, lambda x: [n for _, own in rows_of(x) for n in own])
        )

    def table(self, rule: Rule, derive: Callable[..., Hyperparameters], *arguments: Any) -> Tensor:
        """Of an elementwise rule. `derive` takes the arguments, and then one of the step's rows."""
        key, rows_of = (derive, arguments), self._rows_of
        if key not in self._tables:
            self._tables[key] = hyperparameter_table(
                self.backend,
                rule.scalars,
                self._row_count,
                lambda x: [derive(*arguments, *row) for row in rows_of(x)],
            )
        return self._tables[key]


def _negated(scalars: Any) -> Any:
    return plain_sgd(-1)


def _without_decay(
    scalars: Callable[[Any], Any], common: CommonScalars, own: Any
) -> Hyperparameters:
    return common._replace(l2=0.0, shrink=1.0), scalars(own)


def _blending(field: str, common: CommonScalars, own: Any) -> Hyperparameters:
    return toward_gradient(getattr(own, field))


def _moving(common: CommonScalars, own: Any) -> Hyperparameters:
    kept = ("shrink", "average_rate", "start_average", "step")
    return CommonScalars(**{name: getattr(common, name) for name in kept}), plain_sgd(own.lr)


class WholeTensor:
    """What a composite rule may use of one tensor. `numbers` are its scalars, on the device."""

    def __init__(
        self,
        step: CompositeStep,
        index: int,
        operands: Sequence[Any],
        flags: TensorFlags,
        structure: tuple[Any, ...],
    ) -> None:
        self._step, self._index, self._operands, self._flags = step, index, list(operands), flags
        self.shape, self.structure = operands[WEIGHTS].shape, structure
        self.numbers = step.rule.scalars(*cast(Any, step.numbers[flags.row]))
        self._skipping = Clipping(skip_nonfinite=step.clipping.skip_nonfinite)

    def mask(self) -> Array | None:
        mask = self._operands[MASKS]
        return None if mask is None else _as_array(mask, mask.dtype)

    def weights(self) -> Array:
        """With zeros for those that are frozen."""
        weights, mask = _as_array(self._operands[WEIGHTS]), self.mask()
        return weights if mask is None else where(mask, weights, 0.0)

    def gradient(self) -> Array:
        """Unscaled, masked and clipped."""
        return self.through(SGD, _negated, states=0)

    def through(self, rule: Rule, scalars: Callable[[Any], Any], states: int) -> Array:
        """What a rule makes of the gradient, of the first few states, and of weights of 0."""
        step, unused = self._step, [None] * (len(rule.states) - states)
        result = wrap(step.backend.zeros(self.shape))
        own, scales = (
            self._operands[at : at + states] for at in (STATES, STATES + len(step.rule.states))
        )
        gradient, mask = self._operands[:WEIGHTS]
        scales += unused if scales else []
        columns = one_tensor(gradient, operand_of(result), *own, *unused, *scales, mask=mask)
        self._apply(rule, columns, self._flags, step.clipping, _without_decay, scalars)
        return result

    def blended(self, state: int, target: Array, rate: str, masked: bool = False) -> Array:
        """Moves a float32 state part of the way to the target. `rate` names one of the scalars."""
        own, mask = self._operands[STATES + state], self._operands[MASKS] if masked else None
        columns = one_tensor(operand_of(target), own, None, mask=mask)
        self._apply(SGD, columns, TensorFlags(self._flags.row), self._skipping, _blending, rate)
        return _as_array(own)

    def move(self) -> None:
        with autocast(enabled=False):  # A recorded step is the same wherever it is replayed.
            direction = as_row_major(self._step.rule.direction(self), FLOAT32)
        mask, weights, average = self._operands[MASKS:STATES]
        columns = one_tensor(operand_of(direction), weights, None, mask=mask, average=average)
        self._apply(
            SGD, columns, self._flags._replace(clear_gradient=False), self._skipping, _moving
        )

    def _apply(
        self, rule: Rule, columns: Columns, flags: TensorFlags, clipping: Clipping, *derive: Any
    ) -> None:
        step, op = self._step, ApplyRule(rule, [flags], clipping, [self._index], columns)
        step.backend.launch(op, *op.operands(step.table(rule, *derive), step.norms, columns))


def _as_array(operand: Any, dtype: Any = np.float32) -> Array:
    """On the CPU, the caller's own arrays may have any strides, and weights any type."""
    is_host = isinstance(operand, np.ndarray)
    return wrap(CPU.wrap(np.asarray(operand, dtype, order="C")) if is_host else operand)
