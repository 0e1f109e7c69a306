"""Low-rank adaptation (Hu and others, 2021), with peft's names."""

from collections.abc import Sequence
from math import isfinite
from typing import Any

from .._errors import InputError
from .causal_lm import CausalLM
from .layers import Linear, LinearNF4, LoRA, Router, replace

ALL_LINEAR, OUTPUT_LAYER = "all-linear", "lm_head"


def adapted_layers(model: CausalLM) -> dict[str, LoRA]:
    return {name: x for name, x in model.named_modules() if isinstance(x, LoRA)}


def linear_layers(model: CausalLM) -> dict[str, Any]:
    """The blocks' linear layers and the output layer, by name."""
    kinds = Linear, LinearNF4
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


def target_layers(model: CausalLM, targets: str | Sequence[str] = ALL_LINEAR) -> dict[str, Any]:
    layers, chosen = linear_layers(model), set[str]()
    for target in map(str.strip, targets.split(",") if isinstance(targets, str) else targets):
        found = {name for name in layers if f".{name}".endswith(f".{target}")}
        if target in ("gate_proj", "up_proj"):  # As in peft, either means the experts' pair.
            found |= {name for name in layers if name.endswith(".experts.gate_up_proj")}
        if target == ALL_LINEAR:
            found = {name for name, x in layers.items() if not isinstance(x, Router)}
            found -= {OUTPUT_LAYER, f"{OUTPUT_LAYER}.base_layer"}
        if not found:
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise InputError(f"LoRA cannot target {target!r}; this model has {known}")
        chosen |= found
    if not chosen:
        raise InputError("LoRA needs at least one target")
    return {name: layer for name, layer in layers.items() if name in chosen}


def untrained(layers: dict[str, Any], rank: int, alpha: float, dropout: float) -> dict[str, LoRA]:
    """A LoRA layer around each of these. Its B is 0, so it changes nothing yet."""
    adapted = {name: LoRA(layer, rank, alpha, dropout) for name, layer in layers.items()}
    for layer in adapted.values():
        layer.lora_B.weight.data.write(0)
    return adapted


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

    `targets` are names, such as ["q_proj", "v_proj"]. "all-linear" means all but the output
    layer, which is "lm_head", and the routers of experts.
    """
    if adapted_layers(model):
        raise InputError("the model already has an adapter; train that, or merge it first")
    if isinstance(rank, bool) or not isinstance(rank, int) or rank < 1:
        raise InputError(f"the rank must be a whole number above 0, not {rank!r}")
    if not isfinite(alpha) or alpha <= 0:
        raise InputError(f"alpha must be a number above 0, not {alpha!r}")
    install(model, untrained(target_layers(model, targets), rank, alpha, dropout))
    return model
