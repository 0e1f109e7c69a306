"""The layers of all the models. They start with shapes alone, and loading gives them values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ... import Array, Parameter, nn, ops


def _placeholder(*shape: int) -> Parameter:
    return Parameter(np.broadcast_to(np.float32(0), shape))  # It takes no memory.


class Embedding(nn.Module):
    """As in torch, looking up the row `padding_idx` gives it no gradient."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        self.weight = _placeholder(num_embeddings, embedding_dim)
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.read_rows: Callable[[Any], Any] | None = None  # of a table that stays on the host

    def forward(self, indices: Any) -> Array:
        rows = ops.take(self.weight, indices)
        if self.padding_idx is None or not rows.requires_grad:
            return rows
        return ops.where(indices[..., None] == self.padding_idx, rows.detach(), rows)

    def keep_rows(self, count: int) -> None:
        """From now on the weight has room for only so many rows, which `page_in` fills."""
        self.weight = _placeholder(count, self.weight.shape[1])

    def page_in(self, tokens: Any) -> Any:
        """Brings these tokens' rows to the device if they are not there. Returns their indices."""
        if self.read_rows is None:
            return tokens
        needed, indices = np.unique(tokens, return_inverse=True)
        rows = np.zeros(self.weight.shape, self.weight.dtype)
        rows[: len(needed)] = self.read_rows(needed)
        self.weight.data.write(rows)
        return indices.reshape(tokens.shape).astype(tokens.dtype)


class Linear(nn.Module):
    """With `fan_in_fan_out` its weight is stored transposed, as GPT-2's are."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool, fan_in_fan_out: bool = False
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.fan_in_fan_out = fan_in_fan_out
        shape = (in_features, out_features) if fan_in_fan_out else (out_features, in_features)
        self.weight = _placeholder(*shape)
        self.bias = _placeholder(out_features) if bias else None

    def forward(self, x: Array, residual: Array | None = None, *, low_rank: Any = None) -> Array:
        weight = self.weight if self.fan_in_fan_out else self.weight.T
        return ops.matmul(x, weight, self.bias, residual=residual, low_rank=low_rank)


class LoRA(nn.Module):
    """y = base_layer(x) + alpha / rank · B A x."""

    def __init__(
        self, base_layer: Any, rank: int, alpha: float, dropout: float, linear: Any = nn.Linear
    ) -> None:
        self.base_layer, self.rank, self.alpha = base_layer, rank, alpha
        self.lora_dropout = nn.Dropout(dropout)
        self.lora_A = linear(base_layer.in_features, rank, bias=False)
        self.lora_B = linear(rank, base_layer.out_features, bias=False)

    def forward(self, x: Array, residual: Array | None = None) -> Any:
        if self.training and self.lora_dropout.p:  # Then the two products have different inputs.
            low = self.lora_A(self.lora_dropout(x)) * (self.alpha / self.rank)
            return self.base_layer(x, self.lora_B(low, residual))
        return self.base_layer(x, residual, low_rank=self.low_rank())

    def low_rank(self) -> tuple[Array, Array, float]:
        return self.lora_A.weight.T, self.lora_B.weight.T, self.alpha / self.rank

    def weight_change(self) -> Any:
        """On the host, as (outputs, inputs)."""
        return self.lora_B.weight.numpy() * (self.alpha / self.rank) @ self.lora_A.weight.numpy()


def replace(model: nn.Module, name: str, layer: nn.Module) -> None:
    """Puts the layer in the place of the one with this dotted name."""
    *path, own = name.split(".")
    for part in path:
        model = getattr(model, part)
    setattr(model, own, layer)
