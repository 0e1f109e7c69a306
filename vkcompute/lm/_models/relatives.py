"""The relatives of Llama. Each says how it differs."""

from typing import Any

import numpy as np

from ... import Array, nn, ops
from .._errors import require_setting
from .delta_net import GatedDeltaNet
from .experts import MixtureOfExperts
from .layers import Linear
from .llama import FULL, MLP, NORMS_AFTER, NORMS_AROUND, Attention, Block, Design, Llama, gated

LINEAR = "linear_attention"


class Mistral(Llama):
    """Also the first Ministral, in which only some blocks have the sliding window."""

    def differences(self, index: int) -> dict[str, Any]:
        return {}


class Ministral3(Mistral):
    def query_scale(self, indices: Any) -> Any:
        """Beyond the original context, queries grow with the logarithm of their position."""
        rope = self.config.rope_parameters
        contexts = indices // rope["original_max_position_embeddings"]
        if not contexts.any():
            return None
        scale = 1 + rope["llama_4_scaling_beta"] * np.log1p(contexts)
        return scale.astype(np.float32)[..., None, None]


class Qwen2(Llama):
    def differences(self, index: int) -> dict[str, Any]:
        return dict(qkv_bias=True)


class Qwen3(Llama):
    def differences(self, index: int) -> dict[str, Any]:
        return dict(self.attention_biases(), qk_norms="each head")


class Qwen3Moe(Qwen3):
    def block(self, index: int, design: Design) -> Block:
        config = self.config
        is_dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
        mlp = (
            MLP(design) if is_dense or not config.num_experts else MixtureOfExperts(design, config)
        )
        return Block(design, self_attn=Attention(design), mlp=mlp)


class Qwen3_5(Qwen3):
    layer_types = FULL, LINEAR
    has_partial_rotary = True

    def ignores(self, name: str) -> bool:
        return name.startswith("model.mtp.")  # which predicts several tokens at once

    def differences(self, index: int) -> dict[str, Any]:
        require_setting("hidden_act", self.config.hidden_act, "silu", "swish")
        return super().differences(index) | dict(
            zero_centered_norms=True,
            gated_attention=True,
            has_rotary=self.config.layer_types[index] != LINEAR,
        )

    def block(self, index: int, design: Design) -> Block:
        if design.layer_type == LINEAR:
            return Block(design, linear_attn=GatedDeltaNet(self.config), mlp=MLP(design))
        return super().block(index, design)


class SmolLM3(Llama):
    def differences(self, index: int) -> dict[str, Any]:
        has_rotary = bool(self.config.no_rope_layers[index])  # Despite its name, 1 means yes.
        return dict(self.attention_biases(), mlp_bias=self.config.mlp_bias, has_rotary=has_rotary)


class Olmo(Llama):
    """OLMo 2 and 3."""

    def differences(self, index: int) -> dict[str, Any]:
        return dict(self.attention_biases(), norms=NORMS_AFTER, qk_norms="all heads")


class Granite(Llama):
    def __init__(self, config: Any) -> None:
        self.embedding_scale = config.embedding_multiplier
        self.logit_scale = 1 / config.logits_scaling
        super().__init__(config)

    def differences(self, index: int) -> dict[str, Any]:
        return super().differences(index) | dict(
            scale=self.config.attention_multiplier, residual_scale=self.config.residual_multiplier
        )


class SharedMLP(nn.Module):
    """Granite 4's names for an MLP with joined weights."""

    def __init__(self, design: Design) -> None:
        self.design = design
        self.input_linear = Linear(design.width, 2 * design.mlp_width, bias=False)
        self.output_linear = Linear(design.mlp_width, design.width, bias=False)

    def forward(self, x: Array, residual: Array | None) -> Any:
        inner = gated(self.design, *ops.split(self.input_linear(x), 2, -1))
        return self.output_linear(inner, residual)


class Granite4(Granite):
    """Those without Mamba layers or experts."""

    layer_types = FULL, "attention"

    def differences(self, index: int) -> dict[str, Any]:
        require_setting("num_local_experts", self.config.num_local_experts, 0)
        return super().differences(index) | dict(
            mlp_width=self.config.shared_intermediate_size,
            has_rotary=self.config.position_embedding_type == "rope",
        )

    def block(self, index: int, design: Design) -> Block:
        return Block(design, self_attn=Attention(design), shared_mlp=SharedMLP(design))


class Phi3(Llama):
    """Also Phi-3.5 and Phi-4."""

    has_partial_rotary = True

    def differences(self, index: int) -> dict[str, Any]:
        return dict(joined_weights=True, residual_dropout=self.config.resid_pdrop)


class Gemma(Llama):
    """What Gemma 2, 3 and 4 share."""

    def __init__(self, config: Any) -> None:
        sees_ahead = config.use_bidirectional_attention or None
        require_setting("use_bidirectional_attention", sees_ahead, None, "vision")
        self.embedding_scale = config.hidden_size**0.5
        self.logit_softcap = config.final_logit_softcapping
        super().__init__(config)

    def differences(self, index: int) -> dict[str, Any]:
        return dict(self.attention_biases(), norms=NORMS_AROUND)


class Gemma2(Gemma):
    def differences(self, index: int) -> dict[str, Any]:
        return super().differences(index) | dict(
            zero_centered_norms=True,
            scale=self.config.query_pre_attn_scalar**-0.5,
            softcap=self.config.attn_logit_softcapping,
        )


class Gemma3(Gemma2):
    def differences(self, index: int) -> dict[str, Any]:
        return super().differences(index) | dict(softcap=None, qk_norms="each head")
