"""The layers of all the models. They start with shapes alone, and loading gives them values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ... import Array, Parameter, nn, ops


def placeholder(*shape: int) -> Parameter:
    return Parameter(np.broadcast_to(np.float32(0), shape))  # It takes no memory.


def zeros_like(x: Array) -> Array:
    return ops.where(False, x.detach(), 0.0)


class Embedding(nn.Module):
    """As in torch, looking up the row `padding_idx` gives it no gradient."""

    def __init__(
        self, count: int, width: int, padding_idx: int | None = None, scale: float = 1.0
    ) -> None:
        self.weight, self.scale = placeholder(count, width), scale
        self.padding_idx = None if padding_idx is None else padding_idx % count
        self.read_rows: Callable[[Any], Any] | None = None  # of a table that stays on the host

    def forward(self, indices: Any) -> Array:
        if self.read_rows is None:
            rows = ops.take(self.weight, indices)
        else:
            rows = self.weight[: indices.size].astype(np.float32).reshape(*indices.shape, -1)
        if self.padding_idx is not None and rows.requires_grad:
            rows = ops.where(indices[..., None] == self.padding_idx, rows.detach(), rows)
        return rows if self.scale == 1 else rows * self.scale

    def keep_on_host(self, read_rows: Callable[[Any], Any], most_tokens: int) -> None:
        """From now on its weight has room only for the rows that `page_in` brings."""
        self.read_rows, self.weight = read_rows, placeholder(most_tokens, self.weight.shape[1])

    def page_in(self, tokens: Any) -> None:
        """The next call is for these tokens."""
        if self.read_rows is not None:
            needed, indices = np.unique(tokens, return_inverse=True)
            self.weight.data[: tokens.size] = self.read_rows(needed)[indices.reshape(-1)]


class Linear(nn.Module):
    """With `fan_in_fan_out` its weight is stored transposed, as GPT-2's are.

    With `groups` it stands for that many layers, whose outputs together are `out_features`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        fan_in_fan_out: bool = False,
        groups: int | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.fan_in_fan_out, self.groups = fan_in_fan_out, groups
        shape = (in_features, out_features) if fan_in_fan_out else (out_features, in_features)
        self.weight = placeholder(*shape)
        self.bias = placeholder(out_features) if bias else None

    def forward(self, x: Array, residual: Array | None = None, **fused: Any) -> Array:
        weight = self.weight if self.fan_in_fan_out else self.weight.T
        return ops.matmul(x, weight, self.bias, residual=residual, **fused)

    def grouped(self, x: Array, offsets: Array) -> Array:
        return _grouped(x, self.weight, offsets)


def _grouped(x: Array, weight: Any, offsets: Array) -> Array:
    stack = weight.reshape(len(offsets), -1, weight.shape[1])
    return ops.grouped_matmul(x, stack.swapaxes(1, 2), offsets)


class Router(Linear):
    """It chooses experts. That is easily upset, so it is never quantized, nor in "all-linear"."""


class LinearNF4(nn.LinearNF4):
    """In the place of a `Linear`."""

    def __init__(self, layer: Linear, blocks: Array) -> None:
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.groups, self.bias = layer.groups, layer.bias
        self.register_buffer("blocks", blocks)


class LoRA(nn.Module):
    """y = base_layer(x) + alpha / rank · B A x. Each of a layer's groups has its own A and B."""

    def __init__(
        self, base_layer: Any, rank: int, alpha: float, dropout: float, linear: Any = nn.Linear
    ) -> None:
        self.base_layer, self.rank, self.alpha = base_layer, rank, alpha
        self.lora_dropout = nn.Dropout(dropout)
        self.lora_A = linear(base_layer.in_features, (base_layer.groups or 1) * rank, bias=False)
        self.lora_B = linear(rank, base_layer.out_features, bias=False)

    def forward(self, x: Array, residual: Array | None = None, gate: Array | None = None) -> Any:
        if self.training and self.lora_dropout.p:  # Then the two products have different inputs.
            low = self.lora_A(self.lora_dropout(x)) * (self.alpha / self.rank)
            y = self.base_layer(x, self.lora_B(low, residual))
            return y if gate is None else nn.swiglu(gate, y)
        return self.base_layer(x, residual, low_rank=self.low_rank(), gate=gate)

    def grouped(self, x: Array, offsets: Array) -> Any:
        low = _grouped(self.lora_dropout(x), self.lora_A.weight, offsets) * (self.alpha / self.rank)
        return self.base_layer.grouped(x, offsets) + _grouped(low, self.lora_B.weight, offsets)

    def low_rank(self) -> tuple[Array, Array, float]:
        return self.lora_A.weight.T, self.lora_B.weight.T, self.alpha / self.rank

    def weight_change(self) -> Any:
        """On the host, as (outputs, inputs)."""
        down = self.lora_A.weight.numpy().reshape(-1, self.rank, self.base_layer.in_features)
        up = self.lora_B.weight.numpy().reshape(len(down), -1, self.rank)
        return (up * (self.alpha / self.rank) @ down).reshape(-1, down.shape[2])


def replace(model: nn.Module, name: str, layer: nn.Module) -> None:
    """Puts the layer in the place of the one with this dotted name."""
    *path, own = name.split(".")
    for part in path:
        model = getattr(model, part)
    setattr(model, own, layer)
