"""Optimizers with the names, defaults and numbers of torch.optim."""

from . import schedules
from ._adam import Adam, Adamax, AdamW, AffectAdam, NAdam, RAdam, ScheduleFreeAdamW, SparseAdam
from ._elementwise import ASGD, SGD, Adadelta, Adagrad, Lion, Momentum, RMSprop, Rprop
from ._lbfgs import LBFGS
from ._optimizer import Optimizer
from ._registry import define, from_config, get
from ._whole_tensor import LAMB, Adafactor, Muon

__all__ = [
    "ASGD",
    "LAMB",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "AffectAdam",
    "Lion",
    "Momentum",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "define",
    "from_config",
    "get",
    "schedules",
]
