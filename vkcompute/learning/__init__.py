"""Update rules as direct calls. They run where their arrays are, or else on "auto"."""

from ._learning_namespace import Learning as _Learning

_anywhere = _Learning(None)

adadelta_update = _anywhere.adadelta_update
adafactor_update = _anywhere.adafactor_update
adagrad_update = _anywhere.adagrad_update
adam_update = _anywhere.adam_update
adamax_update = _anywhere.adamax_update
affect_adam_update = _anywhere.affect_adam_update
dense_gradients = _anywhere.dense_gradients
lamb_update = _anywhere.lamb_update
lion_update = _anywhere.lion_update
muon_update = _anywhere.muon_update
nadam_update = _anywhere.nadam_update
radam_update = _anywhere.radam_update
rmsprop_update = _anywhere.rmsprop_update
schedule_free_adamw_update = _anywhere.schedule_free_adamw_update
sgd_update = _anywhere.sgd_update

__all__ = [
    "adadelta_update",
    "adafactor_update",
    "adagrad_update",
    "adam_update",
    "adamax_update",
    "affect_adam_update",
    "dense_gradients",
    "lamb_update",
    "lion_update",
    "muon_update",
    "nadam_update",
    "radam_update",
    "rmsprop_update",
    "schedule_free_adamw_update",
    "sgd_update",
]
