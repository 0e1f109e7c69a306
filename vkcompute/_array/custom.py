"""Lets a user's own kernel take part in autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._base.dtypes import FLOAT32
from .array import Array, Parameter, tensor_of, wrap
from .autograd import record
from .modes import no_grad
from .operands import activation_type, arrays, as_row_major, converted, is_integer, result_type


def _row_major(value: Any) -> Any:
    if not isinstance(value, Array):
        return value
    # A kernel is written for one type, whatever autocast has made of its input.
    if tensor_of(value).whole and activation_type(value) is FLOAT32:
        return wrap(tensor_of(value))
    return converted(value, result_type(value) if is_integer(value) else FLOAT32)


def custom(forward: Callable[..., Array], backward: Callable[..., Any]) -> Callable[..., Array]:
    """Make a differentiable operation from two functions, which may call kernels.

    `forward(*inputs)` returns one array. `backward(gradient, result, *inputs)` returns the gradient
    of each input, or None for one that has none. Both get row-major arrays, and must not write to
    them.
    """

    def operation(*given: Any) -> Array:
        inputs = [arrays(x)[0] if isinstance(x, Array | Parameter) else x for x in given]
        with no_grad():
            plain = [*map(_row_major, inputs)]
            result = forward(*plain)
        if not isinstance(result, Array):
            raise TypeError(f"forward must return a device array, not {type(result).__name__}")
        gradients: list[Any] = []

        def pull_back(index: int, gradient: Array, result: Array, *plain: Any) -> Array | None:
            if not gradients:
                returned = backward(as_row_major(gradient, FLOAT32), result, *plain)
                gradients.extend(_checked(returned, plain))
            own, gradients[index] = gradients[index], None
            # It becomes a `grad`, which is added to in place, and the user may hold on to it.
            return None if own is None else converted(arrays(gradient, own)[1], FLOAT32)

        edges = [(x, partial(pull_back, i), result, *plain) for i, x in enumerate(inputs)]
        return record(wrap(tensor_of(result)), *edges)

    return operation


def _checked(returned: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    gradients = returned if isinstance(returned, tuple | list) else [returned]
    if len(gradients) != len(inputs):
        raise ValueError(f"backward returned {len(gradients)} gradients for {len(inputs)} inputs")
    for index, (gradient, x) in enumerate(zip(gradients, inputs, strict=True)):
        if gradient is not None and isinstance(x, Array) and gradient.shape != x.shape:
            raise ValueError(
                f"backward returned shape {gradient.shape} for input {index}, of shape {x.shape}"
            )
    return gradients
