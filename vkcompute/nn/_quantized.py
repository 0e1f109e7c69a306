"""A linear layer whose frozen weight takes 4.5 bits an element."""

from typing import Any

import numpy as np

from .._array.array import Array, Parameter, tensor_of, wrap
from .._array.compute import Compute
from .._array.grouped import grouped
from .._array.matmul import linear
from .._array.operands import arrays
from .._base.checks import flag, real_array
from .._base.dtypes import NF4, PACKED_NF4, ElementType, HostArray
from .._base.tensor import Shape, strided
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

    def forward(
        self, x: Any, residual: Any = None, *, low_rank: Any = None, gate: Any = None
    ) -> Array:
        """The other arguments are applied in the same pass, as in `ops.matmul`."""
        x, weight = self._with_weight(x, (self.in_features, self.out_features))
        bias, residual = (z if z is None else arrays(x, z)[1] for z in (self.bias, residual))
        return linear(x, weight, bias, residual, low_rank, gate)

    def grouped(self, x: Any, offsets: Any) -> Array:
        """As `ops.grouped_matmul`. The weight's rows are those of each group's matrix in turn."""
        x, offsets = arrays(x, offsets)
        if self.bias is not None or not offsets.size or self.out_features % offsets.size:
            raise ValueError(f"{self} cannot be {offsets.size} equal layers without a bias")
        shape = offsets.size, self.in_features, self.out_features // offsets.size
        return grouped(*self._with_weight(x, shape), offsets)

    def _with_weight(self, x: Any, shape: Shape) -> tuple[Array, Array]:
        x, blocks = arrays(x, self.blocks)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"{self} got an input of shape {x.shape}")
        strides = (shape[-2] * shape[-1], 1, shape[-2])[-len(shape) :]
        return x, wrap(tensor_of(blocks).at(strided(shape, strides, 0, self._type)))

    def _arguments(self) -> str:
        bias = ", bias=False" if self.bias is None else ""
        return f"{self.in_features}, {self.out_features}{bias}"
