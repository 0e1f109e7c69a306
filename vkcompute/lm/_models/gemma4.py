"""Gemma 4. Its last blocks may reuse earlier keys and values, and each may embed the tokens too."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from ... import Array, Compute, nn, ops
from .._errors import require_setting
from .caches import Positions
from .causal_lm import split_heads
from .experts import Experts, choose
from .layers import Embedding, Linear, Router, placeholder
from .llama import FULL, MLP, Attention, Block, Design, gated
from .relatives import Gemma


class Gemma4Attention(Attention):
    def __init__(self, design: Design, has_keys: bool, has_values: bool) -> None:
        """Without values of its own, it takes its keys for them."""
        self.has_keys, self.has_values = has_keys, has_keys and has_values
        super().__init__(design)
        self.v_norm = nn.RMSNorm(design.head_size, design.epsilon, elementwise_affine=False)
        if not self.has_values:
            del self.v_proj
        if not has_keys:
            del self.k_proj, self.k_norm

    def new_cache(self, compute: Compute, batch: int, steps: int) -> Any:
        return super().new_cache(compute, batch, steps) if self.has_keys else None

    def _heads(self, x: Array) -> tuple[Any, Any, Any, Any]:
        q = self._normalized(self.q_proj(x), self.q_norm)
        if not self.has_keys:
            return q, None, None, None
        k = self.k_proj(x)
        v = self.v_proj(x) if self.has_values else k
        return q, self._normalized(k, self.k_norm), self._normalized(v, self.v_norm), None


class Gemma4Router(nn.Module):
    def __init__(self, design: Design, config: Any) -> None:
        self.scale, self.per_expert_scale = map(placeholder, (design.width, config.num_experts))
        self.norm = nn.RMSNorm(design.width, design.epsilon, elementwise_affine=False)
        self.proj = Router(design.width, config.num_experts, bias=False)
        self.active = config.top_k_experts

    def forward(self, x: Array) -> tuple[Array, Array]:
        scores = self.proj(self.norm(x) * self.scale * x.shape[-1] ** -0.5)
        chosen, shares = choose(scores, self.active)
        return chosen, shares * ops.take(self.per_expert_scale, chosen)


class Gemma4Block(Block):
    mlp: MLP

    def __init__(self, design: Design, config: Any, index: int) -> None:
        has_keys = index < config.num_hidden_layers - config.num_kv_shared_layers
        has_values = not (config.attention_k_eq_v and design.layer_type == FULL)
        attention = Gemma4Attention(design, has_keys, has_values)
        super().__init__(design, self_attn=attention, mlp=MLP(design))
        self.index, norm = index, partial(design.norm, design.width)
        self.layer_scalar = placeholder(1)
        self.layer_scalar.requires_grad = False  # In transformers it is a buffer.
        if size := _per_layer_size(config):
            self.per_layer_input_gate = Linear(design.width, size, bias=False)
            self.per_layer_projection = Linear(size, design.width, bias=False)
            self.post_per_layer_input_norm = norm()
        self.has_experts = getattr(config, "enable_moe_block", False)
        if self.has_experts:
            self.router = Gemma4Router(design, config)
            self.experts = Experts(design, config.num_experts, config.moe_intermediate_size)
            self.pre_feedforward_layernorm_2 = norm()
            self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2 = norm(), norm()

    def forward(self, x: Array, positions: Positions, cache: Any, per_layer: Any = None) -> Any:
        x = self._attended(x, positions, cache)
        branch = partial(self._mlp_and_experts, x) if self.has_experts else self.mlp
        x = self._added(x, branch, *self.design.norms[2:])
        if per_layer is not None:
            inner = gated(self.design, self.per_layer_input_gate(x), per_layer[:, :, self.index])
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(inner))
        return x * self.layer_scalar

    def _mlp_and_experts(self, x: Array, normalized: Array, residual: None) -> Any:
        inner = self.pre_feedforward_layernorm_2(x, for_products=True)
        routed = self.post_feedforward_layernorm_2(self.experts(inner, *self.router(x), None))
        return self.post_feedforward_layernorm_1(self.mlp(normalized)) + routed


def _per_layer_size(config: Any) -> int:
    return getattr(config, "hidden_size_per_layer_input", 0)


class Gemma4(Gemma):
    model: Any
    has_partial_rotary = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if size := _per_layer_size(config):
            rows, width = config.vocab_size_per_layer_input, config.num_hidden_layers * size
            self.model.embed_tokens_per_layer = Embedding(
                rows, width, config.pad_token_id, size**0.5
            )
            self.model.per_layer_model_projection = Linear(config.hidden_size, width, bias=False)
            self.model.per_layer_projection_norm = nn.RMSNorm(size, config.rms_norm_eps)

    def ignores(self, name: str) -> bool:
        found = re.match(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.", name)
        count = self.config.num_hidden_layers
        return bool(found and count - self.config.num_kv_shared_layers <= int(found[1]) < count)

    def layer_config(self, index: int) -> Any:
        return self.config.per_layer_config[index]

    def differences(self, index: int) -> dict[str, Any]:
        is_wide = self.config.use_double_wide_mlp and self._cache_owners()[index] != index
        mlp_width = self.config.intermediate_size * (2 if is_wide else 1)
        return super().differences(index) | dict(
            scale=1.0, qk_norms="each head", mlp_width=mlp_width
        )

    def block(self, index: int, design: Design) -> Block:
        return Gemma4Block(design, self.config, index)

    @property
    def lookup_tables(self) -> list[Embedding]:
        own = [self.model.embed_tokens_per_layer] if _per_layer_size(self.config) else []
        return super().lookup_tables + own

    def _cache_owners(self) -> Sequence[int]:
        types = self.config.layer_types
        count = len(types) - self.config.num_kv_shared_layers
        last = {layer_type: index for index, layer_type in enumerate(types[:count])}
        for layer_type in types[count:]:
            require_setting("type of a layer that shares keys", layer_type, *last)
        return [*range(count), *(last[layer_type] for layer_type in types[count:])]

    def _embedded(self, tokens: Array, positions: Positions) -> tuple[Array, ...]:
        x, model, size = self.embedding(tokens), self.model, _per_layer_size(self.config)
        if not size:
            return (x,)
        projected = model.per_layer_model_projection(x) * x.shape[2] ** -0.5
        projected = model.per_layer_projection_norm(split_heads(projected, size))
        return x, (projected + split_heads(model.embed_tokens_per_layer(tokens), size)) * 0.5**0.5
