"""Optimizers with the names, defaults and numbers of torch.optim."""

from . import schedules
from ._adagrad import Adadelta, Adagrad
from ._adam import Adam, AdamW, AffectAdam
from ._adam_variants import Adamax, NAdam, RAdam
from ._optimizer import Optimizer
from ._registry import from_config, get
from ._rmsprop import RMSprop
from ._sgd import SGD, Momentum

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "AffectAdam",
    "Momentum",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "from_config",
    "get",
    "schedules",
]
