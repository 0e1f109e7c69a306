"""Layers, with torch's arguments, names and starting distributions. They start on the CPU."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod, sqrt
from typing import Any

import numpy as np

from .._array.arithmetic import MULTIPLY, times
from .._array.array import Array, Parameter, backend_of, wrap
from .._array.autograd import record
from .._array.compute import Compute
from .._array.functions import gelu, relu, sigmoid, silu, tanh
from .._array.indexing import take
from .._array.matmul import matmul
from .._array.modes import outside_capture
from .._array.operands import apply, arrays, backend_for, float_type
from .._array.shapes import axes_of_array
from .._array.sparse import take_sparsely
from .._base.checks import count, flag, integers, non_negative, real_array, up_to_one
from .._base.dtypes import HostArray
from ._module import Module
from ._normalizing import normalized, softmax
from ._random import dropout_factors, dropout_key, generator, seeded


def on_cpu(values: HostArray) -> Array:
    return Compute("cpu").array(values, np.float32)


def with_parameter(x: Any, parameter: Parameter | Array) -> list[Array]:
    try:
        return arrays(x, parameter)
    except ValueError as error:
        if isinstance(x, Array) and backend_of(x) is not backend_for([parameter]):
            raise ValueError(f"{error}; move the model with model.to(device)") from None
        raise


class Identity(Module):
    """Returns its input. As in torch, it ignores any arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        return x


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim` into one."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = integers("start_dim and end_dim", (start_dim, end_dim))

    def forward(self, x: Any) -> Array:
        (array,) = arrays(x)
        (start,), (end,) = axes_of_array(array, self.start_dim), axes_of_array(array, self.end_dim)
        if start > end:
            raise ValueError(f"{self} starts after its end, for an input of shape {array.shape}")
        shape = array.shape
        return array.reshape(*shape[:start], prod(shape[start : end + 1]), *shape[end + 1 :])

    def _arguments(self) -> str:
        return f"{self.start_dim}, {self.end_dim}"


class Sequential(Module):
    """Calls its modules in order. They are named "0", "1" and so on."""

    def __init__(self, *modules: Module) -> None:
        for index, module in enumerate(modules):
            if isinstance(module, type) or not callable(module):
                raise TypeError(f"item {index} of a Sequential is {module!r}, not a module")
            setattr(self, str(index), module)

    def __iter__(self) -> Iterator[Any]:
        return iter([item for name, item in vars(self).items() if name.isdigit()])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*[*self][index]) if isinstance(index, slice) else [*self][index]

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class Linear(Module):
    """y = x @ weight.T + bias, with a weight of shape (out_features, in_features).

    Where `mask`, of that shape, is 0 there is no connection: the weight is 0 and stays so.
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, mask: Any = None
    ) -> None:
        self.in_features = count("in_features", in_features, least=1)
        self.out_features = count("out_features", out_features, least=1)
        shape, bound = (self.out_features, self.in_features), 1 / sqrt(self.in_features)
        if mask is not None:
            mask = real_array("the mask", mask) != 0
            if mask.shape != shape:
                raise ValueError(f"the mask has shape {mask.shape}, and the weight has {shape}")
        self._connected = None if mask is None else Compute("cpu").array(mask)
        self.weight = Parameter(on_cpu(generator().uniform(-bound, bound, shape)), mask)
        self.bias = None
        if flag("bias", bias):
            self.bias = Parameter(on_cpu(generator().uniform(-bound, bound, shape[0])))
        self._after_loading()

    def _after_loading(self) -> None:
        if self._connected is not None:
            self.weight.data.write(np.where(self.weight.mask, self.weight.data.numpy(), 0))

    def forward(self, x: Any, residual: Any = None) -> Array:
        """A residual, of the result's shape, is added in the same pass."""
        x, weight = with_parameter(x, self.weight)
        if x.shape[-1:] != weight.shape[1:]:
            raise ValueError(f"{self} got an input of shape {x.shape}")
        if self._connected is not None:
            # Optimizer.to moves only the parameters.
            if backend_of(self._connected) is not backend_of(weight):
                upload = partial(backend_of(weight).upload, self.weight.mask)
                vars(self)["_connected"] = wrap(outside_capture(upload))  # It is only a cache.
            weight = weight * self._connected
        return matmul(x, weight.T, self.bias, residual=residual)

    def _arguments(self) -> str:
        bias = ", bias=False" if self.bias is None else ""
        return f"{self.in_features}, {self.out_features}{bias}"


class Embedding(Module):
    """A table of vectors, looked up by integers of any shape.

    With `sparse`, the weight's gradient holds only the rows that were looked up.
    `optim.SparseAdam`, `SGD` and `Adagrad` take such gradients.
    """

    sparse = False

    def __init__(self, num_embeddings: int, embedding_dim: int, *, sparse: bool = False) -> None:
        self.sparse = flag("sparse", sparse)
        self.num_embeddings = count("num_embeddings", num_embeddings, least=1)
        self.embedding_dim = count("embedding_dim", embedding_dim, least=1)
        shape = self.num_embeddings, self.embedding_dim
        self.weight = Parameter(on_cpu(generator().standard_normal(shape, np.float32)))

    def forward(self, indices: Any) -> Array:
        indices, table = with_parameter(indices, self.weight)
        return take_sparsely(table, indices) if self.sparse else take(table, indices)

    def _arguments(self) -> str:
        sparse = ", sparse=True" if self.sparse else ""
        return f"{self.num_embeddings}, {self.embedding_dim}{sparse}"


class _Norm(Module):
    bias: Parameter | None = None
    zero_centered = False

    def __init__(self, normalized_shape: int | Sequence[int], eps: float, has_weight: bool) -> None:
        lengths = integers("normalized_shape", normalized_shape)
        self.normalized_shape = tuple(count("normalized_shape", n, least=1) for n in lengths)
        self.eps, self.weight = non_negative("eps", eps), None
        if flag("elementwise_affine", has_weight):
            self.weight = Parameter(on_cpu(np.ones(self.normalized_shape)))

    def _normalized(self, x: Any, centres: bool, for_products: bool) -> Array:
        x, weight = (*arrays(x), None) if self.weight is None else with_parameter(x, self.weight)
        axes = len(self.normalized_shape)
        if x.shape[max(0, x.ndim - axes) :] != self.normalized_shape:
            raise ValueError(f"{self} got an input of shape {x.shape}")
        bias = None if self.bias is None else arrays(x, self.bias)[1]
        type_ = float_type(is_product=flag("for_products", for_products))
        return normalized(x, axes, weight, bias, self.eps, centres, type_, self.zero_centered)

    def _arguments(self) -> str:
        return str(self.normalized_shape)


class LayerNorm(_Norm):
    """Gives the last axes a mean of 0 and a variance of 1, and then a learnt scale and shift."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        has_bias = elementwise_affine and flag("bias", bias)
        self.bias = Parameter(on_cpu(np.zeros(self.normalized_shape))) if has_bias else None

    def forward(self, x: Any, *, for_products: bool = False) -> Array:
        """With `for_products`, the result has autocast's type, to which they would round it."""
        return self._normalized(x, True, for_products)


class RMSNorm(_Norm):
    """Gives the last axes a mean square of 1, and then a learnt scale.

    `eps` is float32's own by default, as in torch. With `zero_centered` the scale is 1 + weight, as
    in Gemma, and the weight starts at 0.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        zero_centered: bool = False,
    ) -> None:
        super().__init__(normalized_shape, 2.0**-23 if eps is None else eps, elementwise_affine)
        self.zero_centered = flag("zero_centered", zero_centered)
        if self.zero_centered and self.weight is not None:
            self.weight.data.write(0)

    def forward(self, x: Any, *, for_products: bool = False) -> Array:
        """With `for_products`, the result has autocast's type, to which they would round it."""
        return self._normalized(x, False, for_products)


class Dropout(Module):
    """In training, zeroes each element with probability p and scales the rest by 1 / (1 − p).

    A seed gives the same choices on every device, eager or captured.
    """

    def __init__(self, p: float = 0.5, *, seed: int | None = None) -> None:
        self.p = up_to_one("p", p)
        self._generator = None if seed is None else seeded(seed)

    def forward(self, x: Any) -> Array:
        (array,) = arrays(x)
        if not self.training or not (p := up_to_one("p", self.p)):
            return array
        factors = dropout_factors(array, p, dropout_key(backend_of(array), self._generator))
        y = apply(MULTIPLY, array, factors, type_=float_type(array))
        return record(y, (array, times(array), factors))

    def _arguments(self) -> str:
        return str(self.p)


class ReLU(Module):
    """max(x, 0)."""

    def forward(self, x: Any) -> Array:
        return relu(x)


class GELU(Module):
    """`gelu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Any) -> Array:
        return gelu(x, self.approximate)


class SiLU(Module):
    """x · sigmoid(x)."""

    def forward(self, x: Any) -> Array:
        return silu(x)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: Any) -> Array:
        return tanh(x)


class Sigmoid(Module):
    """1 / (1 + e⁻ˣ)."""

    def forward(self, x: Any) -> Array:
        return sigmoid(x)


class Softmax(Module):
    """`softmax` as a layer."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: Any) -> Array:
        return softmax(x, self.axis)
