"""Array maths on host memory."""

from typing import Any

import numpy as np

from .._backend import Shape
from .._dtypes import HostArray
from .._maths import Formula, Input, Reduction, Strided, strided_view
from .functions import FUNCTIONS

_REDUCTIONS = {Reduction.SUM: np.add, Reduction.MAX: np.maximum, Reduction.MIN: np.minimum}
_INT32 = np.iinfo(np.int32)


def _unrepeated(operand: Strided, shape: Shape) -> HostArray:
    """With a length of 1 where the stride is 0, for NumPy to broadcast."""
    lengths = (n if stride else 1 for n, stride in zip(shape, operand.strides, strict=True))
    return strided_view(operand, tuple(lengths))


def _values(operand: Input, shape: Shape, dtype: Any) -> Any:
    if not isinstance(operand, Strided):
        return dtype(operand)
    values = _unrepeated(operand, shape)
    if values.dtype == np.int64 and dtype is np.int32:
        values = values.clip(_INT32.min, _INT32.max)
    return values.astype(dtype, copy=False)


def _without(operand: Strided, shape: Shape, axis: int) -> HostArray:
    kept = [i for i in range(len(shape)) if i != len(shape) + axis]
    strides = tuple(operand.strides[i] for i in kept)
    return strided_view(operand._replace(strides=strides), tuple(shape[i] for i in kept))


class CpuMaths:
    def apply(self, formula: Formula, shape: Shape, target: Strided, *inputs: Input) -> None:
        dtype, result = np.int32 if formula.integers else np.float32, _unrepeated(target, shape)
        axes = tuple(axis for axis, length in enumerate(shape) if result.shape[axis] != length)
        with np.errstate(all="ignore"):
            values = FUNCTIONS[formula.function](*(_values(x, shape, dtype) for x in inputs))
            if axes:
                # NumPy adds pairwise only along the last axis.
                wide = np.float64 if formula.reduction == Reduction.SUM else dtype
                values = _REDUCTIONS[formula.reduction].reduce(
                    np.broadcast_to(values, shape),
                    axes,
                    dtype if formula.integers else wide,
                    keepdims=True,
                )
            result[...] = values
            if formula.scale != 1:
                result *= formula.scale

    def matmul(
        self, shape: Shape, scale: float, target: Strided, a: Strided, b: Strided, *bias: Strided
    ) -> None:
        result = _without(target, shape, -1)
        with np.errstate(all="ignore"):
            np.matmul(_without(a, shape, -2), _without(b, shape, -3).swapaxes(-1, -2), out=result)
            if scale != 1:
                result *= scale
            for term in bias:
                result += _without(term, shape, -1)

    def gather(self, target: HostArray, table: HostArray, indices: HostArray) -> None:
        np.take(table, indices, 0, target, "clip")

    def scatter_add(self, table: HostArray, rows: HostArray, indices: HostArray) -> None:
        valid = (indices >= 0) & (indices < len(table))
        with np.errstate(all="ignore"):
            np.add.at(table, indices[valid], rows[valid])

    def cross_entropy(
        self, target: HostArray, logits: HostArray, labels: HostArray, factors: HostArray | None
    ) -> None:
        counts = (labels >= 0) & (labels < logits.shape[1])
        labelled = np.arange(len(labels)), np.where(counts, labels, 0)
        with np.errstate(all="ignore"):
            margins = logits - logits.max(1, keepdims=True)
            weights = np.exp(margins, out=None if factors is None else target)
            totals = weights.sum(1)
            if factors is None:
                target[...] = np.log(totals) - margins[labelled]
            else:
                target /= totals[:, None]
                target[labelled] -= 1
                target *= factors[:, None]
        target[~counts] = 0
