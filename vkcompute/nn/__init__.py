"""Layers, activations and losses, for training a whole model on the device."""

from .._array.array import Parameter
from .._array.functions import gelu, relu, sigmoid, tanh
from .._array.modes import no_grad
from ._checkpoint import checkpoint
from ._layers import (
    GELU,
    Dropout,
    Embedding,
    Flatten,
    Identity,
    LayerNorm,
    Linear,
    ReLU,
    Sequential,
    Sigmoid,
    Softmax,
    Tanh,
)
from ._losses import cross_entropy, mse_loss
from ._module import Module
from ._normalizing import log_softmax, softmax
from ._random import manual_seed

__all__ = [
    "GELU",
    "Dropout",
    "Embedding",
    "Flatten",
    "Identity",
    "LayerNorm",
    "Linear",
    "Module",
    "Parameter",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "checkpoint",
    "cross_entropy",
    "gelu",
    "log_softmax",
    "manual_seed",
    "mse_loss",
    "no_grad",
    "relu",
    "sigmoid",
    "softmax",
    "tanh",
]
