"""GPT-2."""

from functools import partial
from typing import Any

from ... import Array, Compute, nn, ops
from .._errors import InputError, require_setting
from .caches import KeyValueCache, Positions, Scoring
from .causal_lm import CausalLM, split_heads
from .layers import Embedding, Linear

_APPROXIMATIONS = dict(gelu_new="tanh", gelu_pytorch_tanh="tanh", gelu="none")
_linear = partial(Linear, bias=True, fan_in_fan_out=True)


class Attention(nn.Module):
    def __init__(self, config: Any, depth: int) -> None:
        self.c_attn = _linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = _linear(config.n_embd, config.n_embd)
        self.heads, self.dropout_p = config.n_head, config.attn_pdrop
        self.head_size = config.n_embd // config.n_head
        scale = self.head_size**-0.5 if config.scale_attn_weights else 1.0
        self.scoring = Scoring(scale / depth if config.scale_attn_by_inverse_layer_idx else scale)

    def forward(self, x: Array, positions: Positions, cache: Any, residual: Array | None) -> Any:
        q, k, v = (split_heads(part, self.head_size) for part in ops.split(self.c_attn(x), 3, -1))
        dropout_p = self.dropout_p if self.training else 0
        return self.c_proj(cache.attend(q, k, v, positions, self.scoring, dropout_p), residual)


class MLP(nn.Module):
    def __init__(self, config: Any) -> None:
        self.c_fc = _linear(config.n_embd, config.n_inner or 4 * config.n_embd)
        self.act = nn.GELU(_APPROXIMATIONS[config.activation_function])
        self.c_proj = _linear(self.c_fc.out_features, config.n_embd)

    def forward(self, x: Array, residual: Array | None) -> Any:
        return self.c_proj(self.act(self.c_fc(x)), residual)


class Block(nn.Module):
    def __init__(self, config: Any, depth: int) -> None:
        norm = partial(nn.LayerNorm, config.n_embd, config.layer_norm_epsilon)
        self.ln_1, self.attn = norm(), Attention(config, depth)
        self.ln_2, self.mlp = norm(), MLP(config)
        self.dropout = nn.Dropout(config.resid_pdrop)

    def new_cache(self, compute: Compute, batch: int, steps: int) -> KeyValueCache:
        return KeyValueCache(compute, (batch, self.attn.heads, steps, self.attn.head_size), None)

    def forward(self, x: Array, positions: Positions, cache: Any) -> Any:
        x = self._added(x, partial(self.attn, self.ln_1(x, for_products=True), positions, cache))
        return self._added(x, partial(self.mlp, self.ln_2(x, for_products=True)))

    def _added(self, x: Array, branch: Any) -> Any:
        """Without dropout, the branch's last product adds x in its own pass."""
        return x + self.dropout(branch(None)) if self.training and self.dropout.p else branch(x)


class Decoder(nn.Module):
    def __init__(self, config: Any) -> None:
        self.wte = Embedding(config.vocab_size, config.n_embd)
        self.wpe = Embedding(config.n_positions, config.n_embd)
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = nn.Sequential(*(Block(config, 1 + i) for i in range(config.n_layer)))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)


class GPT2(CausalLM):
    prefix, fan_in_fan_out = "transformer.", True

    def __init__(self, config: Any) -> None:
        require_setting("activation_function", config.activation_function, *_APPROXIMATIONS)
        require_setting("add_cross_attention", config.add_cross_attention, False)
        self.transformer, self.rotaries = Decoder(config), {}
        super().__init__(config)

    @property
    def embedding(self) -> Embedding:
        return self.transformer.wte

    @property
    def blocks(self) -> nn.Sequential:
        return self.transformer.h

    @property
    def final_norm(self) -> nn.Module:
        return self.transformer.ln_f

    def _embedded(self, tokens: Array, positions: Positions) -> tuple[Array, ...]:
        decoder, length = self.transformer, tokens.shape[1]
        if length > self.longest:
            raise InputError(f"this GPT-2 takes up to {self.longest:,} tokens, not {length:,}")
        return (decoder.drop(decoder.wte(tokens) + decoder.wpe(positions.indices)),)
