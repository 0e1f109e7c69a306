"""Adafactor."""

from math import sqrt
from typing import Any, cast

import numpy as np

from .._array.arithmetic import MULTIPLY, maximum
from .._array.array import tensor_of, wrap
from .._array.operands import apply
from .._base.checks import (
    at_least_one,
    count,
    non_negative,
    not_positive,
    optional_non_negative,
    several,
)
from .._base.dtypes import FLOAT32
from .._base.tensor import Shape, Tensor, empty
from .._engine.cpu import CPU
from .._kernels.update.factors import AdafactorScalars, UpdateFactors, fits_the_kernel
from .._kernels.update.rule import STATES, WEIGHTS, Columns, Results, Rule, Values, one_tensor
from .._update.composite import Composite, Stages, picked
from .._update.direct import AnyArray, DirectCalls, checked_rate, with_decay
from ._sgd import SGD, plain_sgd, toward_gradient

_FLOAT32_EPSILON = 2.0**-23
_ROWS, _COLUMNS = STATES, STATES + 1


def adafactor_scalars(
    lr: float, beta2_decay: float, epsilons: tuple[float | None, float], d: float, t: int
) -> AdafactorScalars:
    first, second = epsilons
    first = _FLOAT32_EPSILON if first is None else first
    return AdafactorScalars(min(lr, 1 / sqrt(t)), t**beta2_decay, first, second, d)


def _adafactor_shapes(shape: Shape) -> tuple[Shape | None, ...]:
    if len(shape) < 2:
        return None, None, shape
    return (*shape[:-1], 1), (*shape[:-2], 1, shape[-1]), None


def adafactor(
    s: AdafactorScalars, w: Values, g: Values, row: Values, column: Values, variance: Values
) -> Results:
    if row is not None:
        own = row * column
    if variance is not None:
        own = variance + s.rate * (g * g - variance)
    return g / np.sqrt(np.maximum(own, s.epsilon1 * s.epsilon1)), row, column, own


def _step_size(s: AdafactorScalars, w_size: float, u_size: float) -> float:
    return s.lr * max(w_size, s.epsilon2) / max(u_size / s.d, 1.0)


ADAFACTOR_RULE = Rule(
    "adafactor", AdafactorScalars, adafactor, ("exact",) * 3, step_size=_step_size, factored=True
)


def _launch(stages: Stages, given: Columns) -> None:
    """The rule reads each row's share of its matrix's mean, in the place of the row's factor."""
    backend, columns, usual = stages.backend, [*map(list, given)], []
    for i, (weights, rows) in enumerate(zip(given[WEIGHTS], given[_ROWS], strict=True)):
        if rows is None or not weights.size:
            continue
        if backend is CPU or fits_the_kernel(weights.shape, cast(Any, backend).largest_binding):
            usual.append(i)
            columns[_ROWS][i] = (
                np.empty(rows.shape, np.float32) if backend is CPU else empty(backend, rows.shape)
            )
        else:
            columns[_ROWS][i], columns[_COLUMNS][i] = _whole_variance(stages, i, given), None
    if usual:
        op = UpdateFactors([stages.flags[i] for i in usual], stages.clipping, usual)
        own = picked([*given[:WEIGHTS], columns[_ROWS], given[_ROWS], given[_COLUMNS]], usual)
        backend.launch(op, *op.operands(stages.table, stages.norms, own))
    stages.measure_and_apply(ADAFACTOR_RULE, columns)


def _whole_variance(stages: Stages, index: int, columns: Columns) -> Tensor:
    """With array maths, for a tensor whose factors are too large for the kernel."""
    gradient, mask, weights, _, *factors, _ = (column[index] for column in columns)
    backend, rank, rows_of = stages.backend, len(weights.shape), stages.rows_of
    g, flags = wrap(backend.zeros(weights.shape)), [*stages.flags]
    flags[index] = flags[index]._replace(clear_gradient=False)  # The rule has yet to read it.
    stages = stages._replace(flags=flags, ops={})
    copying = stages.derived_table(SGD, lambda common, _: (common, plain_sgd(-1)))
    stages.apply(SGD, copying, [index], one_tensor(gradient, tensor_of(g), None, mask=mask))
    blending = stages.derived_table(SGD, lambda _, own: toward_gradient(own.rate))
    for factor, axis in zip(factors, (rank - 1, rank - 2), strict=True):
        terms = g.shape[axis] if mask is None else maximum(wrap(mask).sum(axis, keepdims=True), 1)
        mean = tensor_of(apply(MULTIPLY, g, g, over=[axis]) / terms)
        stages.ops.clear()
        stages.apply(SGD, blending, [index], one_tensor(mean, factor, None), on_gradients=False)
    terms = g.shape[-2]
    if mask is not None:
        terms = maximum(wrap(mask).max(-1, keepdims=True).sum(-2, keepdims=True), 1)
    least = backend.fed(
        (), FLOAT32, lambda x: [cast(Any, rows_of(x)[flags[index].row][1]).epsilon1]
    )
    rows = wrap(factors[0])
    return tensor_of(
        rows / maximum(rows.sum(-2, keepdims=True) / terms, wrap(least)) * wrap(factors[1])
    )


ADAFACTOR = Composite(
    AdafactorScalars, _launch, ADAFACTOR_RULE.states, _adafactor_shapes, decouples_decay=True
)


def adafactor_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    row_var: AnyArray | None = None,
    col_var: AnyArray | None = None,
    learning_rate: float = 1e-2,
    beta2_decay: float = -0.8,
    epsilon: tuple[float | None, float] = (None, 1e-3),
    d: float = 1.0,
    *,
    step: int,
    variance: AnyArray | None = None,
    weight_decay: float = 0.0,
    clear_grad: bool = False,
) -> Any:
    """Step number `step` of Adafactor, counted from 1. Returns the weights and the states.

    Weights of shape (..., m, n) take a `row_var` of (..., m, 1) and a `col_var` of (..., 1, n).
    With fewer axes they take a `variance` of their own shape instead.
    """
    lr = checked_rate(learning_rate)
    scalars = adafactor_scalars(
        lr,
        not_positive("beta2_decay", beta2_decay),
        several("epsilon", epsilon, (optional_non_negative, non_negative)),
        at_least_one("d", d),
        count("step", step, 1),
    )
    states = {"row_var": row_var, "col_var": col_var, "variance": variance}
    row = with_decay(weight_decay, lr, True), scalars
    return self._update(ADAFACTOR, weights, gradients, states, row, clear_grad, optional=states)
