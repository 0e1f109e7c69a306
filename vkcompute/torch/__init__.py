"""Every optimizer as a `torch.optim.Optimizer`, for tensors on the CPU."""

from .._base.extras import require

require("torch", "torch")

from .. import optim as _optim  # noqa: E402
from ._optimizer import Optimizer, adapt  # noqa: E402

LAMB = adapt(_optim.LAMB)
SGD = adapt(_optim.SGD)
Adadelta = adapt(_optim.Adadelta)
Adafactor = adapt(_optim.Adafactor)
Adagrad = adapt(_optim.Adagrad)
Adam = adapt(_optim.Adam)
AdamW = adapt(_optim.AdamW)
Adamax = adapt(_optim.Adamax)
AffectAdam = adapt(_optim.AffectAdam)
Lion = adapt(_optim.Lion)
Momentum = adapt(_optim.Momentum)
Muon = adapt(_optim.Muon)
NAdam = adapt(_optim.NAdam)
RAdam = adapt(_optim.RAdam)
RMSprop = adapt(_optim.RMSprop)
ScheduleFreeAdamW = adapt(_optim.ScheduleFreeAdamW)

__all__ = [
    "LAMB",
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
    "ScheduleFreeAdamW",
    "adapt",
]
