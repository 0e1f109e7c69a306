"""A linear layer whose frozen weight takes 4.5 bits an element."""

from typing import Any

import numpy as np

from .._array.array import Array, Parameter, tensor_of, wrap
from .._array.compute import Compute
from .._array.matmul import linear
from .._array.operands import arrays
from .._base.checks import flag, real_array
from .._base.dtypes import NF4, PACKED_NF4, ElementType, HostArray
from .._base.tensor import strided
from .._kernels.nf4 import dequantize, quantize
from ._module import Module

_TYPES_BY_WORDS = {type_.block_bytes // 4: type_ for type_ in (NF4, PACKED_NF4)}


class LinearNF4(Module):
    """As `Linear`, from a given weight of shape (out_features, in_features), which is frozen.

    It holds that as bitsandbytes' NF4 does, with a scale for each 64 elements, in the buffer
    `blocks`. The product unpacks them as it goes. With `packed_scales` those scales are rounded to
    a byte each, and an element takes 4.125 bits.
    """

    blocks: Array

    def __init__(self, weight: Any, bias: Any = None, *, packed_scales: bool = False) -> None:
        values = real_array("the weight", weight)
        if values.ndim != 2 or not values.size:
            raise ValueError(f"the weight must be a matrix, not of shape {values.shape}")
        self.out_features, self.in_features = values.shape
        self.bias = None
        if bias is not None:
            self.bias = Parameter(Compute("cpu").array(bias, np.float32))
            if self.bias.shape != values.shape[:1]:
                raise ValueError(f"a bias of shape {self.bias.shape} does not fit {values.shape}")
        type_ = PACKED_NF4 if flag("packed_scales", packed_scales) else NF4
        self.register_buffer("blocks", Compute("cpu").array(quantize(values, type_)))

    @property
    def packed_scales(self) -> bool:
        return self._type is PACKED_NF4

    @property
    def _type(self) -> ElementType:
        return _TYPES_BY_WORDS[self.blocks.shape[1]]

    def dequantize(self) -> HostArray:
        """The weight that it multiplies by, in float32."""
        rows = range(self.out_features)
        return dequantize(self.blocks.numpy(), self._type, rows, self.in_features)

    def forward(self, x: Any, residual: Any = None, *, low_rank: Any = None) -> Array:
        """`residual` and `low_rank` are added in the same pass, as in `ops.matmul`."""
        x, blocks = arrays(x, self.blocks)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"{self} got an input of shape {x.shape}")
        shape = self.in_features, self.out_features
        weight = wrap(tensor_of(blocks).at(strided(shape, (1, shape[0]), 0, self._type)))
        bias, residual = (z if z is None else arrays(x, z)[1] for z in (self.bias, residual))
        return linear(x, weight, bias, residual, low_rank)

    def _arguments(self) -> str:
        return f"{self.in_features}, {self.out_features}" + ", bias=False" * (self.bias is None)
