"""Layers, activations and losses, for training a whole model on the device."""

from .._array.array import Parameter
from .._array.functions import gelu, relu, sigmoid, silu, swiglu, tanh
from .._array.modes import no_grad
from ._attention import rope, scaled_dot_product_attention
from ._channel_norms import BatchNorm1d, BatchNorm2d, GroupNorm
from ._checkpoint import checkpoint
from ._convolution import Conv1d, Conv2d
from ._layers import (
    GELU,
    Dropout,
    Embedding,
    Flatten,
    Identity,
    LayerNorm,
    Linear,
    ReLU,
    RMSNorm,
    Sequential,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from ._losses import binary_cross_entropy_with_logits, cross_entropy, linear_cross_entropy, mse_loss
from ._module import Module
from ._normalizing import log_softmax, softmax
from ._pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d
from ._quantized import LinearNF4
from ._random import manual_seed

__all__ = [
    "GELU",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "Identity",
    "LayerNorm",
    "Linear",
    "LinearNF4",
    "MaxPool2d",
    "Module",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "binary_cross_entropy_with_logits",
    "checkpoint",
    "cross_entropy",
    "gelu",
    "linear_cross_entropy",
    "log_softmax",
    "manual_seed",
    "mse_loss",
    "no_grad",
    "relu",
    "rope",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "swiglu",
    "tanh",
]
