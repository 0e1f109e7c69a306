"""Update rules as direct calls. They run where their arrays are, or else on "auto"."""

from ._calls import Learning as _Learning

_anywhere = _Learning(None)

adam_update = _anywhere.adam_update
affect_adam_update = _anywhere.affect_adam_update
rmsprop_update = _anywhere.rmsprop_update
sgd_update = _anywhere.sgd_update

__all__ = ["adam_update", "affect_adam_update", "rmsprop_update", "sgd_update"]
