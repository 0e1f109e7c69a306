"""What all the language models share: the stack of blocks, its caches, and the loss."""

from __future__ import annotations

import os
from collections.abc import Sequence
from math import inf
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ... import Array, Compute, DeviceInfo, Parameter, nn, ops
from .caches import KeyValueCache, KeyValues, Positions
from .layers import Embedding, Linear, LoRA
from .rotary import Rotary

if TYPE_CHECKING:
    from typing_extensions import Self

IGNORED = -100


def split_heads(x: Array, head_size: int) -> Array:
    """To (batch, length, heads, head size)."""
    return x.reshape(*x.shape[:2], -1, head_size)


def default_device() -> str:
    """VKCOMPUTE_DEVICE, or else "auto", as for optimizers."""
    return os.environ.get("VKCOMPUTE_DEVICE", "").strip() or "auto"


def compute_for(device: str | DeviceInfo | Compute | None) -> Compute:
    return device if isinstance(device, Compute) else Compute(device or default_device())


class CausalLM(nn.Module):
    """Calling it with tokens of shape (batch, length) gives the logits of each next token.

    Its weights have transformers' names. With `gradient_checkpointing` it keeps only each block's
    input for `backward()`, and computes the rest again.
    """

    prefix: ClassVar[str]  # of all weights but the output layer's
    fan_in_fan_out = False  # whether its blocks' linear layers store their weights transposed
    gradient_checkpointing = False
    blocks_per_checkpoint = 1
    logit_scale = 1.0
    logit_softcap: float | None = None
    rotaries: dict[str, Rotary]  # by the type of layer
    compute: Compute
    source = ""  # the name or folder that it was loaded from
    stored_config: dict[str, Any]  # config.json, as it was read
    whole_config: Any  # transformers' form of that
    generation_config: dict[str, Any]
    stored_as: dict[str, Any]  # for each weight, the tensors that it was read from
    chat_template: str | None = None  # that its adapter was trained with, in the place of its own

    def __init__(self, config: Any) -> None:
        """The config is that of the text model. A subclass has made its other layers."""
        self.config = self.whole_config = config
        self.longest: int = config.max_position_embeddings
        self.stored_config, self.generation_config, self.stored_as = {}, {}, {}
        self.lm_head: Linear | LoRA = Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embedding.weight

    @property
    def embedding(self) -> Embedding:
        raise NotImplementedError

    @property
    def blocks(self) -> nn.Sequential:
        """Each has `new_cache`, and is called with its input, the positions and its cache."""
        raise NotImplementedError

    @property
    def final_norm(self) -> nn.Module:
        raise NotImplementedError

    @property
    def output_weight(self) -> Parameter:
        head = self.lm_head
        weight: Parameter = (head.base_layer if isinstance(head, LoRA) else head).weight
        return weight

    @property
    def lookup_tables(self) -> list[Embedding]:
        """The embeddings that only tokens look into, and so can stay on the host."""
        return [] if self.config.tie_word_embeddings else [self.embedding]

    @property
    def longest_short(self) -> float:
        """The length beyond which a sequence's earlier positions change too."""
        return min((x.longest_short for x in self.rotaries.values()), default=inf)

    @property
    def has_other_towers(self) -> bool:
        """Whether it is the text model of one that also takes images or sound."""
        return self.whole_config is not self.config

    def ignores(self, name: str) -> bool:
        """Whether published files have a tensor of this name that it has no use for."""
        return False

    def end_tokens(self) -> list[int]:
        ends = self.stored_config.get("eos_token_id", self.config.eos_token_id)
        ends = self.generation_config.get("eos_token_id", ends)
        return ends if isinstance(ends, list) else [] if ends is None else [ends]

    def to(self, device: Any) -> Self:
        compute = compute_for(device)
        super().to(compute).compute = compute
        return self

    def forward(self, tokens: Any) -> Array:
        return self._logits(self._of_whole_sequences(self._integers("tokens", tokens)))

    def loss(self, tokens: Any, labels: Any, reduction: str = "mean") -> Array:
        """The cross-entropy of each label but the first, given the tokens before it.

        A label of −100 is ignored. `reduction` is "mean", "sum" or "none".
        """
        tokens, labels = self._integers("tokens", tokens), self._integers("labels", labels)
        if labels.shape != tokens.shape:
            raise ValueError(f"the labels have shape {labels.shape}, the tokens {tokens.shape}")
        return nn.linear_cross_entropy(
            self._for_the_output_layer(self._of_whole_sequences(tokens)[:, :-1]),
            self.output_weight,
            labels[:, 1:],
            IGNORED,
            reduction=reduction,
            softcap=self.logit_softcap,
            low_rank=self.lm_head.low_rank() if isinstance(self.lm_head, LoRA) else None,
        )

    def page_in(self, tokens: Any) -> None:
        """Call this before it runs on these tokens, if some of its tables are on the host."""
        for table in self.lookup_tables:
            table.page_in(tokens)

    def new_caches(self, batch: int, steps: int) -> list[Any]:
        """One for each block."""
        caches = [block.new_cache(self.compute, batch, steps) for block in self.blocks]
        return [caches[owner] for owner in self._cache_owners()]

    def positions(self, steps: Any, padding: Any, lengths: Any, caches: Sequence[Any]) -> Positions:
        """On the host. `padding` and `lengths` have a number for each sequence."""
        # A sequence that has ended goes on with the others, perhaps beyond what the model takes.
        last = self.longest - 1 if caches else None
        indices = (steps - padding[:, None]).clip(0, last).astype(np.int32)
        found = Positions(
            indices,
            {name: rotary.table(indices, lengths) for name, rotary in self.rotaries.items()},
            self.query_scale(indices),
            (steps >= padding[:, None])[..., None] if steps[0] < padding.max() else None,
        )
        if caches and len(steps) == 1:
            spans = np.stack([padding, steps.repeat(len(padding))], 1)
            return found._replace(spans=spans.astype(np.int32))
        by_window = {x.window: x for x in caches if isinstance(x, KeyValueCache)}
        return found._replace(visible={n: x.visible(steps, padding) for n, x in by_window.items()})

    def next_logits(self, tokens: Any, positions: Positions, caches: Sequence[Any]) -> Array:
        """Adds the tokens to the caches. Returns each sequence's logits after its last."""
        hidden = self._hidden(self._integers("tokens", tokens), positions, caches)
        return self._logits(hidden[:, -1])

    def _embedded(self, tokens: Array, positions: Positions) -> tuple[Array, ...]:
        """The first block's input, and then any arrays that all the blocks take."""
        return (self.embedding(tokens),)

    def query_scale(self, indices: Any) -> Any:
        """A factor for the queries at these positions, if they have one."""
        return None

    def _cache_owners(self) -> Sequence[int]:
        """For each block, the one whose keys and values it uses."""
        return range(len(self.blocks))

    def _of_whole_sequences(self, tokens: Array) -> Array:
        length, owners = tokens.shape[1], [*self._cache_owners()]
        positions = self.positions(np.arange(length), np.zeros(1, int), np.array([length]), ())
        own = [KeyValues(is_shared=owners.count(i) > 1) for i in range(len(owners))]
        return self._hidden(tokens, positions, [own[owner] for owner in owners])

    def _hidden(self, tokens: Array, positions: Positions, caches: Sequence[Any]) -> Array:
        blocks, step = [*zip(self.blocks, caches, strict=True)], self.blocks_per_checkpoint

        def through(first: int, x: Array, positions: Positions, *others: Array) -> Array:
            for block, cache in blocks[first : first + step]:
                x = block(x, positions, cache, *others)
            return x

        positions = self._uploaded(positions)
        x, *others = self._embedded(tokens, positions)
        for first in range(0, len(blocks), step):
            # The last block's backward pass comes at once, so a checkpoint would save little.
            if self.gradient_checkpointing and first + 1 < len(blocks):
                x = nn.checkpoint(through, first, x, positions, *others)
            else:
                x = through(first, x, positions, *others)
        return x

    def _uploaded(self, positions: Positions) -> Positions:
        """The positions on the device, uploaded once for all the blocks."""

        def upload(x: Any) -> Any:
            if isinstance(x, dict):
                return {name: upload(value) for name, value in x.items()}
            if isinstance(x, tuple):
                return tuple(map(upload, x))
            return self.compute.array(x) if isinstance(x, np.ndarray) else x

        return Positions(*upload(positions))

    def _for_the_output_layer(self, hidden: Array) -> Array:
        x: Array = self.final_norm(hidden, for_products=True)
        return x if self.logit_scale == 1 else x * self.logit_scale

    def _logits(self, hidden: Array) -> Array:
        logits: Array = self.lm_head(self._for_the_output_layer(hidden))
        cap = self.logit_softcap
        return logits if cap is None else ops.tanh(logits / cap) * cap

    def _integers(self, name: str, values: Any) -> Array:
        given = values if isinstance(values, Array | Parameter) else np.asarray(values)
        if given.ndim != 2 or not given.size:
            raise ValueError(f"the {name} must have the shape (batch, length), not {given.shape}")
        if given.dtype.kind not in "iu":
            raise TypeError(f"the {name} must be integers, not {given.dtype}")
        return given if isinstance(given, Array) else self.compute.array(given, np.int64)
