"""The gradients of a dense layer, for backpropagation by hand."""

from math import prod
from typing import Any

from .._array import Array
from .._compute import Compute
from .._parameter import Parameter
from .._tape import no_grad
from ..ops._launch import as_array, compute_of
from ..ops._matmul import product


def dense_gradients(compute: Compute | None, delta: Any, inputs: Any) -> tuple[Array, Array]:
    given = delta, inputs
    if compute is None or any(isinstance(x, Array | Parameter) for x in given):
        own, compute = compute, compute_of(given)
        if own is not None and own._open_backend() is not compute._backend:
            raise ValueError(f"the arrays are on {compute.device}, not on {own.device}")
    delta, inputs = (as_array(compute, x) for x in given)
    batch = prod(delta.shape[:-1])
    if not delta.ndim or not inputs.ndim or delta.shape[:-1] != inputs.shape[:-1] or not batch:
        raise ValueError(
            f"delta has shape {delta.shape} and inputs {inputs.shape}; they need the same batch, "
            "of at least one example, before their last axes"
        )
    with no_grad():
        delta, inputs = (x.reshape(batch, x.shape[-1]) for x in (delta, inputs))
        return product(delta.T, inputs, scale=1 / batch), delta.mean(0)
