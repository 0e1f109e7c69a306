"""Layers, activations and losses, for training a whole model on the device."""

from .._tape import no_grad
from ..ops._elementwise import gelu, relu, sigmoid, tanh
from ._layers import (
    GELU,
    Dropout,
    Embedding,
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
    "LayerNorm",
    "Linear",
    "Module",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Tanh",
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
