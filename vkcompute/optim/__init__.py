"""Optimizers with the names, defaults and numbers of torch.optim."""

from . import schedules
from ._adagrad import Adadelta, Adagrad
from ._adam import Adam, AdamW, AffectAdam
from ._adam_variants import Adamax, NAdam, RAdam, SparseAdam
from ._define import define
from ._lbfgs import LBFGS
from ._lion import Lion
from ._optimizer import Optimizer
from ._registry import from_config, get
from ._rmsprop import RMSprop
from ._rprop import Rprop
from ._schedule_free import ScheduleFreeAdamW
from ._sgd import ASGD, SGD, Momentum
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
