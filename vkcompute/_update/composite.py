"""Rules whose step depends on whole tensors, and so takes several stages over all of them."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar, cast

from .._base.tensor import Shape, Tensor, empty
from .._engine.backend import Backend
from .._kernels.update.ops import NORM_WIDTH, ApplyRule, MeasureRule
from .._kernels.update.rule import (
    COMMON_SCALARS,
    Clipping,
    Columns,
    Hyperparameters,
    Rule,
    StateKind,
    TensorFlags,
)

_Op = TypeVar("_Op")
# Gives a step's hyperparameters. It takes the argument of the recording's run.
RowsOf = Callable[[Any], Sequence[Hyperparameters]]


class Composite(NamedTuple):
    scalars: Any  # a NamedTuple
    launch: "Callable[[Stages, Columns], None]"
    states: tuple[StateKind, ...]
    # For weights of a shape, that of each state, or None for one that they do not have.
    state_shapes: Callable[[Shape], tuple[Shape | None, ...]] | None = None
    only_matrices: bool = False
    decouples_decay: bool = False
    structure: tuple[str, ...] = ()  # the settings that decide its work, rather than its numbers


def hyperparameter_table(backend: Backend, scalars: Any, row_count: int, rows_of: RowsOf) -> Tensor:
    def supply(argument: object) -> list[float]:
        return [*chain.from_iterable(chain.from_iterable(rows_of(argument)))]

    return backend.fed(
        (row_count, COMMON_SCALARS + len(scalars._fields)), backend.scalar_type, supply
    )


def picked(columns: Columns, tensors: Sequence[int]) -> list[list[Any]]:
    return [[column[i] for i in tensors] for column in columns]


class Stages(NamedTuple):
    """What the stages of one launch share."""

    backend: Backend
    flags: Sequence[TensorFlags]
    clipping: Clipping
    structures: Sequence[tuple[Any, ...]]  # each tensor's settings that decide its work
    table: Tensor
    norms: Tensor | None
    rows_of: RowsOf
    ops: dict[object, Any]  # kept from launch to launch, since on the CPU they take time to make

    def derived_table(self, rule: Rule, derive: Callable[[Any, Any], Hyperparameters]) -> Tensor:
        """For an elementwise rule. `derive` takes the two parts of one of the step's rows."""
        rows_of = self.rows_of
        return hyperparameter_table(
            self.backend,
            rule.scalars,
            self.table.shape[0],
            lambda x: [derive(*r) for r in rows_of(x)],
        )

    def op(self, key: object, make: Callable[[], _Op]) -> _Op:
        if key not in self.ops:
            self.ops[key] = make()
        return cast(_Op, self.ops[key])

    def apply(
        self,
        rule: Rule,
        table: Tensor,
        tensors: Sequence[int],
        columns: Columns,
        on_gradients: bool = True,
    ) -> None:
        """To some of the tensors. Unless it is `on_gradients`, it neither clips nor clears."""
        flags, clipping = [self.flags[i] for i in tensors], self.clipping
        if not on_gradients:
            flags = [own._replace(clear_gradient=False) for own in flags]
            clipping = Clipping(skip_nonfinite=clipping.skip_nonfinite)
        key = rule, on_gradients, *tensors
        op = self.op(key, lambda: ApplyRule(rule, flags, clipping, tensors, columns))
        self.backend.launch(op, *op.operands(table, self.norms, columns))

    def measure_and_apply(self, rule: Rule, columns: Columns) -> None:
        """A whole-tensor rule, to all the tensors."""
        backend, given = self.backend, (rule, self.flags, self.clipping, range(len(self.flags)))
        ops = self.op(rule, lambda: (MeasureRule(*given, columns), ApplyRule(*given, columns)))
        measures = empty(backend, (len(self.flags), NORM_WIDTH), backend.scalar_type)
        for op in ops:
            backend.launch(op, *op.operands(self.table, self.norms, columns, measures))
