"""Low-rank adaptation (Hu and others, 2021), with peft's names."""

from collections.abc import Sequence
from math import isfinite
from typing import Any

from .. import Array, nn
from ._errors import InputError
from ._layers import Linear, replace
from ._model import CausalLM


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
        scale = self.alpha / self.rank
        if self.training and self.lora_dropout.p:  # Then the two products have different inputs.
            low = self.lora_A(self.lora_dropout(x)) * scale
            return self.base_layer(x, self.lora_B(low, residual))
        low_rank = self.lora_A.weight.T, self.lora_B.weight.T, scale
        return self.base_layer(x, residual, low_rank=low_rank)

    def weight_change(self) -> Any:
        """On the host, as (outputs, inputs)."""
        return self.lora_B.weight.numpy() * (self.alpha / self.rank) @ self.lora_A.weight.numpy()


def adapted_layers(model: CausalLM) -> dict[str, LoRA]:
    return {name: x for name, x in model.named_modules() if isinstance(x, LoRA)}


def target_layers(model: CausalLM, targets: str | Sequence[str] = "all-linear") -> dict[str, Any]:
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, Linear | nn.LinearNF4) and layer is not model.lm_head
    }
    if targets == "all-linear":
        return layers
    chosen = set()
    for target in [targets] if isinstance(targets, str) else targets:
        if not (found := {name for name in layers if f".{name}".endswith(f".{target}")}):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise InputError(f"LoRA cannot target {target!r}; this model's blocks have {known}")
        chosen |= found
    if not chosen:
        raise InputError("LoRA needs at least one target")
    return {name: layer for name, layer in layers.items() if name in chosen}


def install(model: CausalLM, layers: dict[str, LoRA]) -> None:
    for layer in layers.values():
        layer.to(model.compute).train(model.training)
    model.requires_grad_(False)
    for name, layer in layers.items():
        replace(model, name, layer)


def add_lora(
    model: CausalLM,
    rank: int = 16,
    alpha: float = 32,
    targets: str | Sequence[str] = "all-linear",
    dropout: float = 0.0,
) -> CausalLM:
    """Give linear layers a trainable change of low rank, and freeze all else. Returns the model.

    `targets` are names, such as ["q_proj", "v_proj"]. "all-linear" means all in the blocks.
    """
    if adapted_layers(model):
        raise InputError("the model already has an adapter; train that, or merge it first")
    if isinstance(rank, bool) or not isinstance(rank, int) or rank < 1:
        raise InputError(f"the rank must be a whole number above 0, not {rank!r}")
    if not isfinite(alpha) or alpha <= 0:
        raise InputError(f"alpha must be a number above 0, not {alpha!r}")
    layers = target_layers(model, targets)
    adapted = {name: LoRA(layer, rank, alpha, dropout) for name, layer in layers.items()}
    for layer in adapted.values():
        layer.lora_B.weight.data.write(0)  # So the model starts as it was.
    install(model, adapted)
    return model
