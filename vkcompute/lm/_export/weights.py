"""A model's weights as plain tensors on the host, with any adapter added to them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ... import nn
from .._models.causal_lm import CausalLM
from .._models.layers import LoRA


class Weight(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any  # that it is stored in. A 4-bit one gets that of the output layer.
    read: Callable[[], Any]  # It may give a wider type, so that nothing is rounded twice.


def _merged(layer: Any, is_transposed: bool) -> Any:
    base = layer.base_layer if isinstance(layer, LoRA) else layer
    if isinstance(base, nn.LinearNF4):
        values = base.dequantize()
    else:
        values = base.weight.numpy().T if is_transposed else base.weight.numpy()
    if isinstance(layer, LoRA):
        values = np.add(change := layer.weight_change(), values, out=change)
    return values.T if is_transposed else values


def merged_weights(model: CausalLM) -> dict[str, Weight]:
    """By transformers' names. A tied output layer is among them only if it has been adapted."""
    weights = {
        name.replace(".base_layer.", "."): Weight(parameter.shape, parameter.dtype, parameter.numpy)
        for name, parameter in model.named_parameters()
        if ".lora_" not in name
    }
    for name, layer in model.named_modules():
        if isinstance(layer, nn.LinearNF4 | LoRA) and not name.endswith(".base_layer"):
            base = layer.base_layer if isinstance(layer, LoRA) else layer
            is_transposed = model.fan_in_fan_out and layer is not model.lm_head
            shape = base.out_features, base.in_features
            dtype = (model.output_weight if isinstance(base, nn.LinearNF4) else base.weight).dtype
            read = partial(_merged, layer, is_transposed)
            weights[f"{name}.weight"] = Weight(shape[::-1] if is_transposed else shape, dtype, read)
    return weights
