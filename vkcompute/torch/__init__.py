"""torch's models on our device, data-parallel training, and our optimizers as torch's."""

from typing import TYPE_CHECKING

from .._base.extras import require

require("torch", "torch")

from .. import optim as _optim  # noqa: E402
from ._data_parallel import DataParallel  # noqa: E402
from ._optimizer import Optimizer, adapt  # noqa: E402

if TYPE_CHECKING:
    from ._convert.module import convert
else:

    def __getattr__(name):
        """`convert` needs more of torch than the optimizers do, and is slow to import."""
        if name != "convert":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._convert.module import convert

        return convert


ASGD = adapt(_optim.ASGD)
LAMB = adapt(_optim.LAMB)
LBFGS = adapt(_optim.LBFGS)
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
Rprop = adapt(_optim.Rprop)
ScheduleFreeAdamW = adapt(_optim.ScheduleFreeAdamW)
SparseAdam = adapt(_optim.SparseAdam)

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
    "DataParallel",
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
    "adapt",
    "convert",
]
