"""The Llama family: Llama, Mistral, Qwen2 and Qwen3.

Mistral and some Qwens limit attention to a sliding window. Qwen2 adds biases to the queries, keys
and values, and Qwen3 normalizes each head of the queries and keys.
"""

from typing import Any

import numpy as np

from ... import Array, nn
from .causal_lm import CausalLM, Context, Dimensions, require_setting, split_heads
from .layers import Embedding, Linear


class Attention(nn.Module):
    def __init__(self, config: Any, size: Dimensions) -> None:
        family = config.model_type
        has_bias = family in ("llama", "qwen3") and config.attention_bias
        queries, keys = size.heads * size.head_size, size.key_heads * size.head_size
        self.q_proj, self.k_proj, self.v_proj = (
            Linear(size.width, n, has_bias or family == "qwen2") for n in (queries, keys, keys)
        )
        self.o_proj = Linear(queries, size.width, has_bias)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(size.head_size, config.rms_norm_eps) if family == "qwen3" else None
            for _ in range(2)
        )
        self.head_size, self.dropout_p = size.head_size, config.attention_dropout

    def forward(self, x: Array, context: Context, residual: Array) -> Any:
        q, k, v = (
            split_heads(project(x), self.head_size)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        cos, sin = context.position_table[:, :1], context.position_table[:, 1:]
        if self.q_norm and self.k_norm:  # Only attention's products read what rope makes of them.
            q, k = self.q_norm(q, for_products=True), self.k_norm(k, for_products=True)
        q, k = nn.rope(q, cos, sin), nn.rope(k, cos, sin)
        q, k, v = (z.swapaxes(1, 2) for z in (q, k, v))
        dropout_p = self.dropout_p if self.training else 0
        heads = context.attend(q, k, v, dropout_p, self.head_size**-0.5)
        return self.o_proj(heads, residual)


class MLP(nn.Module):
    def __init__(self, size: Dimensions, bias: bool) -> None:
        self.gate_proj, self.up_proj = (Linear(size.width, size.mlp_width, bias) for _ in range(2))
        self.down_proj = Linear(size.mlp_width, size.width, bias)

    def forward(self, x: Array, residual: Array) -> Any:
        return self.down_proj(nn.swiglu(self.gate_proj(x), self.up_proj(x)), residual)


class Block(nn.Module):
    def __init__(self, config: Any, size: Dimensions) -> None:
        self.self_attn = Attention(config, size)
        self.mlp = MLP(size, config.model_type == "llama" and config.mlp_bias)
        self.input_layernorm = nn.RMSNorm(size.width, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(size.width, config.rms_norm_eps)

    def forward(self, x: Array, context: Context) -> Any:
        x = self.self_attn(self.input_layernorm(x, for_products=True), context, residual=x)
        return self.mlp(self.post_attention_layernorm(x, for_products=True), residual=x)


class Decoder(nn.Module):
    def __init__(self, config: Any, size: Dimensions) -> None:
        self.embed_tokens = Embedding(config.vocab_size, size.width, config.pad_token_id)
        self.layers = nn.Sequential(*(Block(config, size) for _ in size.windows))
        self.norm = nn.RMSNorm(size.width, config.rms_norm_eps)


class Llama(CausalLM):
    prefix = "model."

    def __init__(self, config: Any) -> None:
        require_setting("hidden_act", config.hidden_act, "silu", "swish")
        require_setting("rope_interleaved", getattr(config, "rope_interleaved", False), False)
        width, heads = config.hidden_size, config.num_attention_heads
        size = Dimensions(
            width=width,
            mlp_width=config.intermediate_size,
            heads=heads,
            key_heads=config.num_key_value_heads or heads,
            head_size=getattr(config, "head_dim", None) or width // heads,
            windows=_windows(config),
            longest=config.max_position_embeddings,
        )
        self.frequencies = _frequencies(config.rope_parameters, size.head_size)
        self.model = Decoder(config, size)
        self.gguf_architecture = "llama" if config.model_type == "mistral" else config.model_type
        super().__init__(config, size)

    @property
    def embedding(self) -> Embedding:
        return self.model.embed_tokens

    @property
    def blocks(self) -> nn.Sequential:
        return self.model.layers

    @property
    def final_norm(self) -> nn.Module:
        return self.model.norm

    def position_table(self, length: int) -> Array:
        """The cosines and the sines. The angles are rounded to float32, as in training."""
        angles = np.arange(length, dtype=np.float32)[:, None] * self.frequencies
        return self.compute.array(np.stack([np.cos(angles), np.sin(angles)], 1))


def _windows(config: Any) -> tuple[int | None, ...]:
    window = None if config.model_type == "llama" else config.sliding_window
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for kind in kinds:
        require_setting("layer_types", kind, "full_attention", "sliding_attention")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def unscaled_frequencies(rope: dict[str, Any], head_size: int) -> Any:
    return rope["rope_theta"] ** (-np.arange(0, head_size, 2) / head_size)


def _frequencies(rope: dict[str, Any], head_size: int) -> Any:
    """The radians by which each pair of features turns from one position to the next."""
    require_setting("rope_type", rope.get("rope_type"), "default", "linear", "llama3")
    require_setting("partial_rotary_factor", rope.get("partial_rotary_factor") or 1, 1)
    frequencies = unscaled_frequencies(rope, head_size)
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Pairs that turn only a few times in the original context are slowed by the factor.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        frequencies *= kept + (1 - kept) / rope["factor"]
    return frequencies.astype(np.float32)
