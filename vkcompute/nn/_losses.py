"""Losses. Each is one pass over its input, and so is its gradient."""

from typing import Any

from .._array.arithmetic import DIFFERENCE_TIMES, NOT_EQUAL, SQUARED_DIFFERENCE, WHERE
from .._array.array import Array, backend_of, tensor_of, wrap
from .._array.autograd import record
from .._array.operands import apply, arrays, as_row_major, is_integer, type_of
from .._array.ranges import check_indices
from .._array.reductions import one_over
from .._base.checks import choice, integers
from .._base.dtypes import FLOAT32, INT32
from .._base.tensor import Shape, empty
from .._kernels.cross_entropy import CrossEntropy


def _check_reduction(reduction: str) -> None:
    choice("reduction", reduction, ("mean", "sum", "none"))


def _row_losses(logits: Array, labels: Array) -> Array:
    def run(shape: Shape, *inputs: Array) -> Array:
        target = empty(backend_of(inputs[0]), shape)
        if target.size:
            backend_of(inputs[0]).launch(CrossEntropy(), [target], [*map(tensor_of, inputs)])
        return wrap(target)

    def pull_back(g: Array, logits: Array, labels: Array) -> Array:
        return run(logits.shape, logits, labels, as_row_major(g, FLOAT32))

    rows = as_row_major(logits, FLOAT32 if is_integer(logits) else type_of(logits))
    return record(run(labels.shape, rows, labels), (logits, pull_back, rows, labels))


def cross_entropy(
    logits: Any, labels: Any, *, ignore_index: int = -100, reduction: str = "mean"
) -> Array:
    """−log softmax(logits)[label]. The classes are the last axis, and `labels` has the others.

    A label equal to `ignore_index` adds nothing, and does not count in the mean.
    """
    _check_reduction(reduction)
    (ignored,), (logits, labels) = integers("ignore_index", [ignore_index]), arrays(logits, labels)
    if not logits.ndim or logits.shape[:-1] != labels.shape or not logits.shape[-1]:
        raise ValueError(
            f"logits of shape {logits.shape} do not fit labels of shape {labels.shape}; they need "
            "the labels' shape and then an axis of classes"
        )
    classes = logits.shape[-1]
    check_indices(tensor_of(labels), classes, "label", ignored)
    flat = as_row_major(labels, INT32).reshape(labels.size)
    if 0 <= ignored < classes:  # The kernel skips what is out of range.
        flat, ignored = apply(WHERE, flat == ignored, -1, flat, integers=True), -1
    losses = _row_losses(logits.reshape(labels.size, classes), flat)
    if reduction == "none":
        return losses.reshape(labels.shape)
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / apply(NOT_EQUAL, flat, ignored, over=[0], integers=True).reshape(())


def mse_loss(prediction: Any, target: Any, *, reduction: str = "mean") -> Array:
    """(prediction − target)², for two arrays of the same shape."""
    _check_reduction(reduction)
    a, b = arrays(prediction, target)
    if a.shape != b.shape:
        raise ValueError(f"the prediction has shape {a.shape}, and the target {b.shape}")
    scale = one_over(a.size) if reduction == "mean" else 1.0

    def pull_back(g: Array, own: Array, other: Array) -> Array:
        return apply(DIFFERENCE_TIMES, own, other, g, scale=2 * scale)

    axes = range(0 if reduction == "none" else a.ndim)
    loss = apply(SQUARED_DIFFERENCE, a, b, over=axes, scale=scale)
    record(loss, (a, pull_back, a, b), (b, pull_back, b, a))
    return loss if reduction == "none" else loss.reshape(())
