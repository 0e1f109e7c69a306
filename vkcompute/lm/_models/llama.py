"""The decoder of Llama. Its relatives, in relatives.py, are other settings of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from ... import Array, Compute, nn, ops
from .._errors import InputError, require_setting
from .caches import KeyValueCache, Positions, Scoring
from .causal_lm import CausalLM, split_heads
from .layers import Embedding, Linear
from .rotary import Rotary

FULL, SLIDING = "full_attention", "sliding_attention"
# The names of a block's norms: before and after its attention, and before and after its MLP.
NORMS_BEFORE = "input_layernorm", None, "post_attention_layernorm", None
NORMS_AFTER = None, "post_attention_layernorm", None, "post_feedforward_layernorm"
NORMS_AROUND = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)
_SILU, _GELU = ("silu", "swish"), ("gelu_pytorch_tanh", "gelu_new")


@dataclass(frozen=True)
class Design:
    """The settings of one block. The defaults are Llama's."""

    layer_type: str
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    activation: str
    window: int | None
    attention_dropout: float
    scale: float | None = None  # of the scores. By default it is 1 / √head_size.
    softcap: float | None = None
    has_rotary: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    norms: tuple[str | None, ...] = NORMS_BEFORE
    zero_centered_norms: bool = False
    qk_norms: Literal["each head", "all heads"] | None = None
    joined_weights: bool = False  # one layer for q, k and v, and one for the MLP's gate and up
    gated_attention: bool = False  # q_proj also gives a gate for each head's result
    residual_scale: float = 1.0
    residual_dropout: float = 0.0

    def norm(self, size: int) -> nn.RMSNorm:
        return nn.RMSNorm(size, self.epsilon, zero_centered=self.zero_centered_norms)


class Attention(nn.Module):
    def __init__(self, design: Design) -> None:
        self.design, size = design, design.head_size
        self._add_projections(design.heads * size, design.key_heads * size)
        self.o_proj = Linear(design.heads * size, design.width, design.output_bias)
        self.q_norm, self.k_norm = (
            design.qk_norms and design.norm(size * (heads if design.qk_norms == "all heads" else 1))
            for heads in (design.heads, design.key_heads)
        )
        scale = size**-0.5 if design.scale is None else design.scale
        rotary = design.layer_type if design.has_rotary else None
        self.scoring = Scoring(scale, design.window, design.softcap, rotary)

    def _add_projections(self, queries: int, keys: int) -> None:
        linear = partial(Linear, self.design.width, bias=self.design.qkv_bias)
        if self.design.joined_weights:
            self.qkv_proj = linear(queries + 2 * keys)
        else:
            self.q_proj = linear(2 * queries if self.design.gated_attention else queries)
            self.k_proj, self.v_proj = linear(keys), linear(keys)

    def new_cache(self, compute: Compute, batch: int, steps: int) -> Any:
        shape = batch, self.design.key_heads, steps, self.design.head_size
        return KeyValueCache(compute, shape, self.design.window)

    def forward(self, x: Array, positions: Positions, cache: Any, residual: Array | None) -> Any:
        q, k, v, gate = self._heads(x)
        q = q if positions.query_scale is None else q * positions.query_scale
        dropout_p = self.design.attention_dropout if self.training else 0
        result = cache.attend(q, k, v, positions, self.scoring, dropout_p)
        if gate is not None:
            result = result * nn.sigmoid(gate).reshape(result.shape)
        return self.o_proj(result, residual)

    def _heads(self, x: Array) -> tuple[Any, Any, Any, Any]:
        design, size, gate = self.design, self.design.head_size, None
        if design.joined_weights:
            ends = [design.heads * size, (design.heads + design.key_heads) * size]
            q, k, v = ops.split(self.qkv_proj(x), ends, 2)
        else:
            q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if design.gated_attention:
            q, gate = ops.split(split_heads(q, 2 * size), 2, 3)
        q, k = self._normalized(q, self.q_norm), self._normalized(k, self.k_norm)
        return q, k, split_heads(v, size), gate

    def _normalized(self, x: Array, norm: Any) -> Array:
        """In heads. Only attention's products read it."""
        if norm is not None:
            x = norm(split_heads(x, *norm.normalized_shape), for_products=True)
        return split_heads(x, self.design.head_size)


def gated(design: Design, gate: Array, up: Array) -> Array:
    return nn.swiglu(gate, up) if design.activation in _SILU else nn.gelu(gate, "tanh") * up


class MLP(nn.Module):
    def __init__(self, design: Design) -> None:
        self.design, linear = design, partial(Linear, bias=design.mlp_bias)
        if design.joined_weights:
            self.gate_up_proj = linear(design.width, 2 * design.mlp_width)
        else:
            self.gate_proj = linear(design.width, design.mlp_width)
            self.up_proj = linear(design.width, design.mlp_width)
        self.down_proj = linear(design.mlp_width, design.width)

    def forward(self, x: Array, residual: Array | None = None) -> Any:
        if self.design.joined_weights:
            inner = gated(self.design, *ops.split(self.gate_up_proj(x), 2, -1))
        elif self.design.activation in _SILU:
            inner = self.up_proj(x, gate=self.gate_proj(x))
        else:
            inner = gated(self.design, self.gate_proj(x), self.up_proj(x))
        return self.down_proj(inner, residual)


class Block(nn.Module):
    def __init__(self, design: Design, **branches: nn.Module) -> None:
        """The branches are its attention and then its MLP, by transformers' names."""
        self.design, (self._attention_name, self._mlp_name) = design, branches
        for name, branch in branches.items():
            setattr(self, name, branch)
        for name in filter(None, design.norms):
            setattr(self, name, design.norm(design.width))
        self.dropout = nn.Dropout(design.residual_dropout)

    def new_cache(self, compute: Compute, batch: int, steps: int) -> Any:
        return getattr(self, self._attention_name).new_cache(compute, batch, steps)

    def forward(self, x: Array, positions: Positions, cache: Any) -> Any:
        x = self._attended(x, positions, cache)
        return self._added(x, getattr(self, self._mlp_name), *self.design.norms[2:])

    def _attended(self, x: Array, positions: Positions, cache: Any) -> Any:
        attend = partial(getattr(self, self._attention_name), positions=positions, cache=cache)
        return self._added(x, attend, *self.design.norms[:2])

    def _added(
        self, x: Array, branch: Callable[..., Array], before: str | None, after: str | None
    ) -> Any:
        """x plus the branch's result, with the norms of these names around the branch."""
        inner = getattr(self, before)(x, for_products=True) if before else x
        scale, drops = self.design.residual_scale, self.training and self.dropout.p
        if not after and scale == 1 and not drops:  # Then its last product adds x in the same pass.
            return branch(inner, residual=x)
        change = branch(inner, residual=None)
        change = self.dropout(getattr(self, after)(change) if after else change)
        return x + (change if scale == 1 else change * scale)


class Decoder(nn.Module):
    def __init__(self, embedding: Embedding, blocks: list[Block]) -> None:
        self.embed_tokens, self.layers = embedding, nn.Sequential(*blocks)
        self.norm = blocks[-1].design.norm(blocks[-1].design.width)


class Llama(CausalLM):
    prefix = "model."
    layer_types: tuple[str, ...] = FULL, SLIDING  # that it can have
    embedding_scale = 1.0
    has_partial_rotary = False

    def __init__(self, config: Any) -> None:
        self.config = config
        require_setting("rope_interleaved", getattr(config, "rope_interleaved", False), False)
        designs = [self._design(index) for index in range(config.num_hidden_layers)]
        for design in designs:
            require_setting("layer_types", design.layer_type, *self.layer_types)
            require_setting("hidden_act", design.activation, *_SILU, *_GELU)
        if not designs:
            raise InputError("the model has no layers")
        rope, longest = config.rope_parameters, config.max_position_embeddings
        self.rotaries = {
            x.layer_type: Rotary(rope.get(x.layer_type, rope), x.head_size, longest)
            for x in designs
            if x.has_rotary
        }
        for rotary in () if self.has_partial_rotary else self.rotaries.values():
            share = rotary.settings.get("partial_rotary_factor") or 1
            require_setting("partial_rotary_factor", share, 1)
        shape = config.vocab_size, config.hidden_size
        embedding = Embedding(*shape, config.pad_token_id, self.embedding_scale)
        self.model = Decoder(embedding, [*map(self.block, range(len(designs)), designs)])
        super().__init__(config)
        self.longest = max([longest, *(x.longest for x in self.rotaries.values())])

    def differences(self, index: int) -> dict[str, Any]:
        """The fields of this block's `Design` that do not follow from the usual settings."""
        return dict(
            self.attention_biases(), mlp_bias=getattr(self.config, "mlp_bias", False), window=None
        )

    def attention_biases(self) -> dict[str, Any]:
        return dict(qkv_bias=self.config.attention_bias, output_bias=self.config.attention_bias)

    def block(self, index: int, design: Design) -> Block:
        return Block(design, self_attn=Attention(design), mlp=MLP(design))

    def layer_config(self, index: int) -> Any:
        return self.config

    def _design(self, index: int) -> Design:
        config = self.layer_config(index)
        types, window = (getattr(config, x, None) for x in ("layer_types", "sliding_window"))
        layer_type = types[index] if types else SLIDING if window else FULL
        width, heads = config.hidden_size, config.num_attention_heads
        usual = Design(
            layer_type=layer_type,
            width=width,
            mlp_width=config.intermediate_size,
            heads=heads,
            key_heads=config.num_key_value_heads or heads,
            head_size=getattr(config, "head_dim", None) or width // heads,
            epsilon=config.rms_norm_eps,
            activation=getattr(config, "hidden_activation", None) or config.hidden_act,
            window=window if layer_type == SLIDING else None,
            attention_dropout=config.attention_dropout or 0.0,
        )
        return replace(usual, **self.differences(index))

    @property
    def embedding(self) -> Embedding:
        return self.model.embed_tokens

    @property
    def blocks(self) -> nn.Sequential:
        return self.model.layers

    @property
    def final_norm(self) -> nn.Module:
        return self.model.norm
