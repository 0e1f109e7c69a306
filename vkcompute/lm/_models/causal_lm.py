"""What all the language models share: the stack of blocks, the loss, and causal attention."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import chain
from math import inf
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from ... import Array, Compute, DeviceInfo, Parameter, nn, ops
from .._errors import InputError
from .layers import Embedding, Linear, LoRA

if TYPE_CHECKING:
    from typing_extensions import Self

IGNORED = -100


class Dimensions(NamedTuple):
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_size: int
    windows: Sequence[int | None]  # of each block: how many of the latest tokens a query sees
    longest: int  # the most positions that the model was made for


class KeyValueCache(NamedTuple):
    """For one sequence. Each block has its keys and values as (1, heads, capacity, head size)."""

    blocks: list[tuple[Array, Array]]
    position_table: Array


class Context(NamedTuple):
    """What one block needs to know of the tokens' places."""

    position_table: Array  # with a row for each token
    window: int | None = None
    # The rest is for tokens that join a cache.
    mask: Array | None = None
    positions: Array | None = None
    cached: tuple[Array, Array] | None = None

    def attend(self, q: Array, k: Array, v: Array, dropout_p: float, scale: float) -> Array:
        """From (batch, heads, length, head size) to (batch, length, width)."""
        if self.cached is not None:
            self.cached[0][:, :, self.positions], self.cached[1][:, :, self.positions] = k, v
            k, v = self.cached
        options = self.mask, dropout_p, self.cached is None, scale
        heads = nn.scaled_dot_product_attention(q, k, v, *options, window=self.window)
        return heads.swapaxes(1, 2).reshape(q.shape[0], q.shape[2], -1)


def split_heads(x: Array, head_size: int) -> Array:
    """To (batch, length, heads, head size)."""
    return x.reshape(*x.shape[:2], -1, head_size)


def default_device() -> str:
    """As for optimizers."""
    return os.environ.get("VKCOMPUTE_DEVICE", "").strip() or "auto"


def compute_for(device: str | DeviceInfo | Compute | None) -> Compute:
    return device if isinstance(device, Compute) else Compute(device or default_device())


def require_setting(name: str, value: object, *implemented: object) -> None:
    if value not in implemented:
        raise InputError(
            f"the model's {name} is {value!r}, which is not implemented; it must be "
            + " or ".join(map(repr, implemented))
        )


class CausalLM(nn.Module):
    """Calling it with tokens of shape (batch, length) gives the logits of each next token.

    Its weights have transformers' names. With `gradient_checkpointing` it keeps only each block's
    input for `backward()`, and computes the rest again.
    """

    prefix: ClassVar[str]  # of all weights but the output layer's
    fan_in_fan_out = False  # whether its blocks' linear layers store their weights transposed
    gradient_checkpointing = False
    blocks_per_checkpoint = 1
    compute: Compute
    source = ""  # the name or folder that it was loaded from
    stored_config: dict[str, Any]  # config.json, as it was read
    generation_config: dict[str, Any]
    chat_template: str | None = None  # that its adapter was trained with, in the place of its own
    gguf_architecture: str  # llama.cpp's name for it

    def __init__(self, config: Any, dimensions: Dimensions) -> None:
        self.config, self.dimensions = config, dimensions
        self.lm_head: Linear | LoRA = Linear(dimensions.width, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embedding.weight

    @property
    def embedding(self) -> Embedding:
        raise NotImplementedError

    @property
    def blocks(self) -> nn.Sequential:
        raise NotImplementedError

    @property
    def final_norm(self) -> nn.Module:
        raise NotImplementedError

    @property
    def output_weight(self) -> Parameter:
        head = self.lm_head
        weight: Parameter = (head.base_layer if isinstance(head, LoRA) else head).weight
        return weight

    def position_table(self, length: int) -> Array:
        raise NotImplementedError

    def embedded(self, tokens: Array, position_table: Array) -> Array:
        return self.embedding(tokens)  # type: ignore[no-any-return]

    def end_tokens(self) -> list[int]:
        ends = self.generation_config.get("eos_token_id", self.config.eos_token_id)
        return ends if isinstance(ends, list) else [] if ends is None else [ends]

    def to(self, device: Any) -> Self:
        compute = compute_for(device)
        super().to(compute).compute = compute
        return self

    def forward(self, tokens: Any) -> Array:
        return self._logits(self._hidden(self._integers("tokens", tokens)))

    def loss(self, tokens: Any, labels: Any, reduction: str = "mean") -> Array:
        """The cross-entropy of each label but the first, given the tokens before it.

        A label of −100 is ignored. `reduction` is "mean" or "sum".
        """
        tokens, labels = self._integers("tokens", tokens), self._integers("labels", labels)
        if labels.shape != tokens.shape:
            raise ValueError(f"the labels have shape {labels.shape}, the tokens {tokens.shape}")
        hidden = self.final_norm(self._hidden(tokens)[:, :-1], for_products=True)
        low_rank = self.lm_head.low_rank() if isinstance(self.lm_head, LoRA) else None
        return nn.linear_cross_entropy(
            hidden,
            self.output_weight,
            labels[:, 1:],
            IGNORED,
            reduction=reduction,
            low_rank=low_rank,
        )

    def new_cache(self, capacity: int, smaller: KeyValueCache | None = None) -> KeyValueCache:
        """It starts with the content of a smaller one."""
        size = self.dimensions
        shape, zeros = (1, size.key_heads, capacity, size.head_size), self.compute.zeros
        blocks = [(zeros(shape), zeros(shape)) for _ in size.windows]
        if smaller is not None:
            for new, old in zip(chain(*blocks), chain(*smaller.blocks), strict=True):
                new[:, :, : old.shape[2]] = old
        return KeyValueCache(blocks, self.position_table(capacity))

    def next_logits(self, tokens: Any, positions: Any, cache: KeyValueCache) -> Array:
        """Adds tokens of one sequence to the cache. Returns the logits after the last."""
        tokens, positions = (self._integers("tokens", x[None]) for x in (tokens, positions))
        table, capacity = cache.position_table[positions[0]], len(cache.position_table)
        windows, x = self.dimensions.windows, self.embedded(tokens, table)
        masks = {window: self._mask(positions[0], capacity, window) for window in set(windows)}
        for block, window, cached in zip(self.blocks, windows, cache.blocks, strict=True):
            x = block(x, Context(table, None, masks[window], positions[0], cached))
        return self._logits(x[0, -1:])[0]

    def _hidden(self, tokens: Array) -> Array:
        table, step = self.position_table(tokens.shape[1]), self.blocks_per_checkpoint
        blocks = [*zip(self.blocks, self.dimensions.windows, strict=True)]

        def through(x: Array, table: Array, first: int) -> Array:
            for block, window in blocks[first : first + step]:
                x = block(x, Context(table, window))
            return x

        x = self.embedded(tokens, table)
        for first in range(0, len(blocks), step):
            # The last block's backward pass comes at once, so a checkpoint would save little.
            if self.gradient_checkpointing and first + 1 < len(blocks):
                x = nn.checkpoint(through, x, table, first)
            else:
                x = through(x, table, first)
        return x

    def _logits(self, hidden: Array) -> Array:
        logits: Array = self.lm_head(self.final_norm(hidden, for_products=True))
        return logits

    def _mask(self, positions: Array, keys: int, window: int | None) -> Array:
        distances = positions[:, None] - self.compute.arange(keys)
        is_seen = distances >= 0 if window is None else (distances >= 0) & (distances < window)
        return ops.where(is_seen, 0.0, -inf)

    def _integers(self, name: str, values: Any) -> Array:
        given = values if isinstance(values, Array | Parameter) else np.asarray(values)
        if given.ndim != 2 or not given.size:
            raise ValueError(f"the {name} must have the shape (batch, length), not {given.shape}")
        if given.dtype.kind not in "iu":
            raise TypeError(f"the {name} must be integers, not {given.dtype}")
        return given if isinstance(given, Array) else self.compute.array(given, np.int64)
