"""`Compute.learning`: the direct calls of all the rules."""

from math import prod
from typing import cast

from .._array.array import Array, Operators
from .._array.compute import backend_behind
from .._array.matmul import product
from .._array.modes import no_grad
from .._array.operands import as_array, backend_for
from .._engine.backend import Backend
from . import (
    _adafactor,
    _adagrad,
    _adam,
    _adam_variants,
    _lamb,
    _lion,
    _muon,
    _rmsprop,
    _schedule_free,
    _sgd,
)
from ._direct_calls import AnyArray, DirectCalls


class Learning(DirectCalls):
    """Update rules on one device. Arrays are updated in place and returned.

    `weight_decay` works as in the optimizer of that name. For most it is L2, which adds
    weight_decay · weights to the gradients that the rule sees.
    `clear_grad` zeroes the gradients in the same pass.
    """

    adam_update = _adam.adam_update
    affect_adam_update = _adam.affect_adam_update
    nadam_update = _adam_variants.nadam_update
    radam_update = _adam_variants.radam_update
    adamax_update = _adam_variants.adamax_update
    adagrad_update = _adagrad.adagrad_update
    adadelta_update = _adagrad.adadelta_update
    rmsprop_update = _rmsprop.rmsprop_update
    lion_update = _lion.lion_update
    schedule_free_adamw_update = _schedule_free.schedule_free_adamw_update
    sgd_update = _sgd.sgd_update
    lamb_update = _lamb.lamb_update
    adafactor_update = _adafactor.adafactor_update
    muon_update = _muon.muon_update

    def dense_gradients(self, delta: AnyArray, inputs: AnyArray) -> tuple[Array, Array]:
        """The gradients of y = inputs @ weight.T + bias, averaged over the batch, on the device.

        `delta` is the gradient of y, of shape (batch, outputs), and `inputs` is (batch, inputs).
        Returns the weight's gradient, of shape (outputs, inputs), and the bias's.
        """
        given, own = (delta, inputs), self.compute and backend_behind(self.compute)
        backend = (
            own if own and not any(isinstance(x, Operators) for x in given) else backend_for(given)
        )
        if own not in (None, backend):
            raise ValueError(
                f"the arrays are on {backend.label}, not on {cast(Backend, own).label}"
            )
        delta, inputs = (as_array(backend, x) for x in given)
        batch = prod(delta.shape[:-1])
        if not delta.ndim or not inputs.ndim or delta.shape[:-1] != inputs.shape[:-1] or not batch:
            raise ValueError(
                f"delta has shape {delta.shape} and inputs {inputs.shape}; they need the same "
                "batch, of at least one example, before their last axes"
            )
        with no_grad():
            delta, inputs = (x.reshape(batch, x.shape[-1]) for x in (delta, inputs))
            return product(delta.T, inputs, scale=1 / batch), delta.mean(0)
