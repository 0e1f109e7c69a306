"""A linear layer whose frozen weight takes 4.5 bits an element."""

from typing import Any

import numpy as np

from .._array.array import Array, Parameter
from .._array.autograd import Fused, record, unchanged
from .._array.compute import Compute
from .._array.matmul import narrowed
from .._array.modes import mode
from .._array.operands import arrays, as_floats, as_row_major, computed
from .._base.checks import real_array
from .._base.dtypes import FLOAT32, HostArray
from .._kernels.nf4 import NF4Matmul, dequantize, quantize
from ._module import Module


class LinearNF4(Module):
    """As `Linear`, from a given weight of shape (out_features, in_features), which is frozen.

    It holds that as bitsandbytes' NF4 does, with a scale for each 64 elements, in the buffer
    `blocks`. The product unpacks them as it goes.
    """

    blocks: Array

    def __init__(self, weight: Any, bias: Any = None) -> None:
        values = real_array("the weight", weight)
        if values.ndim != 2 or not values.size:
            raise ValueError(f"the weight must be a matrix, not of shape {values.shape}")
        self.out_features, self.in_features = values.shape
        self.bias = None
        if bias is not None:
            self.bias = Parameter(Compute("cpu").array(bias, np.float32))
            if self.bias.shape != values.shape[:1]:
                raise ValueError(f"a bias of shape {self.bias.shape} does not fit {values.shape}")
        self.register_buffer("blocks", Compute("cpu").array(quantize(values)))

    def dequantize(self) -> HostArray:
        """The weight that it multiplies by, in float32."""
        return dequantize(self.blocks.numpy(), range(self.out_features), self.in_features)

    def forward(self, x: Any, residual: Any = None) -> Array:
        """A residual, of the result's shape, is added in the same pass."""
        x, blocks, *terms = arrays(
            x, self.blocks, *[term for term in (self.bias, residual) if term is not None]
        )
        shape, type_ = (*x.shape[:-1], self.out_features), mode.autocast
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"{self} got an input of shape {x.shape}")
        if residual is not None and terms[-1].shape != shape:
            raise ValueError(f"the residual has shape {terms[-1].shape}, and the product {shape}")

        def product(a: Array, blocks: Array, width: int, transposed: bool, *terms: Array) -> Array:
            rows = narrowed(as_floats(a.detach()), type_).reshape(-1, a.shape[-1])
            own = [as_row_major(term.detach(), FLOAT32).reshape(-1, width) for term in terms]
            result = computed(NF4Matmul(transposed), (len(rows), width), rows, blocks, *own)
            return result.reshape(*a.shape[:-1], width).detach()

        def pull_back(g: Array, blocks: Array, width: int) -> Fused:
            return Fused(lambda *total: product(g, blocks, width, False, *total))

        return record(
            product(x, blocks, self.out_features, True, *terms),
            (x, pull_back, blocks, self.in_features),
            *((term, unchanged) for term in terms),
        )

    def _arguments(self) -> str:
        return f"{self.in_features}, {self.out_features}" + ", bias=False" * (self.bias is None)
