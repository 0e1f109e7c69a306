"""Update rules as direct calls. They run where their arrays are, or else on "auto"."""

from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, Any

from .._array.array import Array, Operators
from .._array.compute import backend_behind
from .._array.matmul import product
from .._array.modes import no_grad
from .._array.operands import as_array, backend_for
from .._update.direct import AnyArray, DirectCalls
from . import (
    _adadelta,
    _adafactor,
    _adagrad,
    _adam,
    _adamax,
    _asgd,
    _lamb,
    _lion,
    _muon,
    _nadam,
    _radam,
    _rmsprop,
    _rprop,
    _schedule_free,
    _sgd,
)


class Learning(DirectCalls):
    """`Compute.learning`: update rules on one device. Arrays are updated in place and returned.

    `weight_decay` works as in the optimizer of that name. For most it is L2, which adds
    weight_decay · weights to the gradients that the rule sees.
    `clear_grad` zeroes the gradients in the same pass.
    """

    # Each of these lines registers a rule's call, as a method here and a function of this module.
    adadelta_update = _adadelta.adadelta_update
    adafactor_update = _adafactor.adafactor_update
    adagrad_update = _adagrad.adagrad_update
    adam_update = _adam.adam_update
    adamax_update = _adamax.adamax_update
    affect_adam_update = _adam.affect_adam_update
    asgd_update = _asgd.asgd_update
    lamb_update = _lamb.lamb_update
    lion_update = _lion.lion_update
    muon_update = _muon.muon_update
    nadam_update = _nadam.nadam_update
    radam_update = _radam.radam_update
    rmsprop_update = _rmsprop.rmsprop_update
    rprop_update = _rprop.rprop_update
    schedule_free_adamw_update = _schedule_free.schedule_free_adamw_update
    sgd_update = _sgd.sgd_update

    def dense_gradients(self, delta: AnyArray, inputs: AnyArray) -> tuple[Array, Array]:
        """The gradients of y = inputs @ weight.T + bias, averaged over the batch, on the device.

        `delta` is the gradient of y, of shape (batch, outputs), and `inputs` is (batch, inputs).
        Returns the weight's gradient, of shape (outputs, inputs), and the bias's.
        """
        given = delta, inputs
        backend = backend_behind(self.compute) if self.compute else backend_for(given)
        if any(isinstance(x, Operators) for x in given) and backend_for(given) is not backend:
            raise ValueError(
                f"the arrays are on {backend_for(given).label}, not on {backend.label}"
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


__all__ = [name for name in vars(Learning) if not name.startswith("_")]
globals().update({name: getattr(Learning(None), name) for name in __all__})

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
