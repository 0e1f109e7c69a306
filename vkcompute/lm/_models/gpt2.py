"""GPT-2."""

from functools import partial
from typing import Any

from ... import Array, nn, ops
from .._errors import InputError
from .causal_lm import CausalLM, Context, Dimensions, require_setting, split_heads
from .layers import Embedding, Linear

_APPROXIMATIONS = dict(gelu_new="tanh", gelu_pytorch_tanh="tanh", gelu="none")
_linear = partial(Linear, bias=True, fan_in_fan_out=True)


class Attention(nn.Module):
    def __init__(self, config: Any, size: Dimensions, depth: int) -> None:
        self.c_attn = _linear(size.width, 3 * size.width)
        self.c_proj = _linear(size.width, size.width)
        self.head_size, self.dropout_p = size.head_size, config.attn_pdrop
        self.scale = size.head_size**-0.5 if config.scale_attn_weights else 1.0
        self.scale /= depth if config.scale_attn_by_inverse_layer_idx else 1

    def forward(self, x: Array, context: Context, residual: Array | None) -> Any:
        parts = ops.split(self.c_attn(x), 3, -1)
        q, k, v = (split_heads(part, self.head_size).swapaxes(1, 2) for part in parts)
        heads = context.attend(q, k, v, self.dropout_p if self.training else 0, self.scale)
        return self.c_proj(heads, residual)


class MLP(nn.Module):
    def __init__(self, config: Any, size: Dimensions) -> None:
        self.c_fc = _linear(size.width, size.mlp_width)
        self.act = nn.GELU(_APPROXIMATIONS[config.activation_function])
        self.c_proj = _linear(size.mlp_width, size.width)

    def forward(self, x: Array, residual: Array | None) -> Any:
        return self.c_proj(self.act(self.c_fc(x)), residual)


class Block(nn.Module):
    def __init__(self, config: Any, size: Dimensions, depth: int) -> None:
        norm = partial(nn.LayerNorm, size.width, config.layer_norm_epsilon)
        self.ln_1, self.attn = norm(), Attention(config, size, depth)
        self.ln_2, self.mlp = norm(), MLP(config, size)
        self.dropout = nn.Dropout(config.resid_pdrop)

    def forward(self, x: Array, context: Context) -> Any:
        x = self._added(x, partial(self.attn, self.ln_1(x, for_products=True), context))
        return self._added(x, partial(self.mlp, self.ln_2(x, for_products=True)))

    def _added(self, x: Array, branch: Any) -> Any:
        """Without dropout, the branch's last product adds x in its own pass."""
        return x + self.dropout(branch(None)) if self.training and self.dropout.p else branch(x)


class Decoder(nn.Module):
    def __init__(self, config: Any, size: Dimensions) -> None:
        self.wte = Embedding(config.vocab_size, size.width)
        self.wpe = Embedding(size.longest, size.width)
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = nn.Sequential(*(Block(config, size, 1 + i) for i in range(config.n_layer)))
        self.ln_f = nn.LayerNorm(size.width, config.layer_norm_epsilon)


class GPT2(CausalLM):
    prefix, fan_in_fan_out, gguf_architecture = "transformer.", True, "gpt2"

    def __init__(self, config: Any) -> None:
        require_setting("activation_function", config.activation_function, *_APPROXIMATIONS)
        require_setting("add_cross_attention", config.add_cross_attention, False)
        width, heads = config.n_embd, config.n_head
        size = Dimensions(
            width=width,
            mlp_width=config.n_inner or 4 * width,
            heads=heads,
            key_heads=heads,
            head_size=width // heads,
            windows=(None,) * config.n_layer,
            longest=config.n_positions,
        )
        self.transformer = Decoder(config, size)
        super().__init__(config, size)

    @property
    def embedding(self) -> Embedding:
        return self.transformer.wte

    @property
    def blocks(self) -> nn.Sequential:
        return self.transformer.h

    @property
    def final_norm(self) -> nn.Module:
        return self.transformer.ln_f

    def position_table(self, length: int) -> Array:
        if length > (most := self.dimensions.longest):
            raise InputError(f"this GPT-2 takes up to {most:,} tokens, not {length:,}")
        return self.transformer.wpe.weight[:length]

    def embedded(self, tokens: Array, position_table: Array) -> Array:
        x: Array = self.transformer.drop(self.transformer.wte(tokens) + position_table)
        return x
