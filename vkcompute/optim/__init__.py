"""Optimizers with the names, defaults and numbers of torch.optim."""

from ._adam import Adam, AdamW, AffectAdam
from ._optimizer import Optimizer
from ._rmsprop import RMSprop
from ._sgd import SGD, Momentum

__all__ = ["SGD", "Adam", "AdamW", "AffectAdam", "Momentum", "Optimizer", "RMSprop"]
