"""Update rules as direct calls. They run where their arrays are, or else on "auto"."""

from ._calls import Learning as _Learning

_anywhere = _Learning(None)

adadelta_update = _anywhere.adadelta_update
adagrad_update = _anywhere.adagrad_update
adam_update = _anywhere.adam_update
adamax_update = _anywhere.adamax_update
affect_adam_update = _anywhere.affect_adam_update
dense_gradients = _anywhere.dense_gradients
lion_update = _anywhere.lion_update
nadam_update = _anywhere.nadam_update
radam_update = _anywhere.radam_update
rmsprop_update = _anywhere.rmsprop_update
sgd_update = _anywhere.sgd_update

__all__ = [
    "adadelta_update",
    "adagrad_update",
    "adam_update",
    "adamax_update",
    "affect_adam_update",
    "dense_gradients",
    "lion_update",
    "nadam_update",
    "radam_update",
    "rmsprop_update",
    "sgd_update",
]
