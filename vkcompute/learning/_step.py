"""The operations of one step of a rule: the norms, if it needs them, and then the update."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from .._array.modes import in_mode, mode, refuse_reading
from .._base.tensor import Tensor, empty
from .._engine.backend import Backend
from .._engine.trace import local
from .._kernels.update.ops import NORM_WIDTH, ApplyRule, FinishNorms, SumSquares, norm_from
from .._kernels.update.rule import (
    GRADIENTS,
    MASKS,
    Clipping,
    Columns,
    Hyperparameters,
    Rule,
    TensorFlags,
)
from ._composite import Composite, RowsOf, Stages, hyperparameter_table

AnyRule = Rule | Composite
# Waits for the latest step, and gives the norm of all its gradients: NaN or inf if any is.
NormReader = Callable[[], float]


def as_given(rows: Sequence[Hyperparameters]) -> Sequence[Hyperparameters]:
    """For a recording whose argument is the hyperparameters themselves."""
    return rows


def _read_norm(backend: Backend, norm: Tensor) -> float:
    if local.trace is not None and local.trace.writes(norm.storage):
        refuse_reading("whether this step was skipped")
    return norm_from(backend.download(norm).tolist())


class Step:
    """It serves one set of layouts, under one autocast.

    `structures` has each tensor's settings of a composite rule.
    """

    def __init__(
        self,
        backend: Backend,
        rule: AnyRule,
        flags: Sequence[TensorFlags],
        clipping: Clipping = Clipping(),  # noqa: B008
        structures: Sequence[tuple[Any, ...]] = (),
    ) -> None:
        self.backend, self.rule, self.flags, self.clipping = backend, rule, flags, clipping
        self._structures, self._row_count = structures, 1 + max(own.row for own in flags)
        self._ops: tuple[SumSquares | None, ApplyRule | None] | None = None
        self._stage_ops: dict[object, Any] = {}
        self._autocast = mode.autocast
        self.read_norm: NormReader | None = None
        if clipping.needs_norms:
            (self._norm,) = backend.allocate(
                [((NORM_WIDTH,), backend.scalar_type)], for_reading=True
            )
            self.read_norm = partial(_read_norm, backend, self._norm)

    def prepare(self, columns: Columns) -> tuple[SumSquares | None, ApplyRule | None]:
        """On the CPU this compiles, so it is best done before a step begins."""
        if self._ops is None:
            rule, flags, clipping = self.rule, self.flags, self.clipping
            self._ops = (
                SumSquares(self.backend, flags, columns) if clipping.needs_norms else None,
                ApplyRule(rule, flags, clipping, range(len(flags)), columns)
                if isinstance(rule, Rule)
                else None,
            )
        return self._ops

    def launch(self, columns: Columns, rows_of: RowsOf) -> None:
        """Now, or into this thread's trace. On Vulkan, all the operands are on the device."""
        backend, (sum_squares, apply_rule) = self.backend, self.prepare(columns)
        table, norms = self.table(rows_of), None
        if sum_squares is not None:
            partials = empty(backend, sum_squares.shape, backend.scalar_type)
            backend.launch(sum_squares, *sum_squares.operands(table, partials, columns))
            norms = self.finish_norms(sum_squares.counts, partials)
        if apply_rule is not None:
            return backend.launch(apply_rule, *apply_rule.operands(table, norms, columns))
        shared = backend, self.flags, self.clipping, self._structures, table, norms, rows_of
        stages = Stages(*shared, self._stage_ops)
        launch = partial(cast(Composite, self.rule).launch, stages, columns)
        in_mode(launch, autocast=self._autocast)

    def run_on_cpu(self, columns: Columns, rows: Sequence[Hyperparameters]) -> None:
        """As `launch`, without making tensors, which would double the time of a small step."""
        sum_squares, apply_rule = self.prepare(columns)
        if apply_rule is None:
            return self.launch(columns, lambda _: rows)
        table, norms = np.array([common + own for common, own in rows], np.float64), None
        if sum_squares is not None:
            finish = FinishNorms(sum_squares.counts, self.clipping)
            partials, norms = np.empty(sum_squares.shape), np.empty(finish.shape)
            sum_squares.on_cpu([partials], [table, *columns[GRADIENTS], *columns[MASKS]])
            finish.on_cpu([norms], [partials])
            self.backend.write(self._norm, norms[0])
        return apply_rule.apply(columns, table, norms)

    def table(self, rows_of: RowsOf) -> Tensor:
        return hyperparameter_table(self.backend, self.rule.scalars, self._row_count, rows_of)

    def finish_norms(
        self, counts: Sequence[int], partials: Tensor, norms: Tensor | None = None
    ) -> Tensor:
        """It leaves a copy of the first where `read_norm` needs no further submit."""
        backend, finish = self.backend, FinishNorms(counts, self.clipping)
        norms = norms or empty(backend, finish.shape, backend.scalar_type)
        backend.launch(finish, [norms], [partials])
        backend.copy(norms.at(self._norm.layout), self._norm)
        return norms

    def clear_host_gradients(self, columns: Columns, tensors: Iterable[int]) -> None:
        """Zeroes those that the device had copies of, on the host and not by a download."""
        for tensor in tensors:
            if (
                self.flags[tensor].clear_gradient
                and type(x := columns[GRADIENTS][tensor]) is np.ndarray
            ):
                x[...] = 0
