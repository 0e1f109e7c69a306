"""Saving a whole model as transformers does, with any adapter added to its weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import nn
from .._base.files import drafting
from ._adapters import TEMPLATE, refuse_to_mix
from ._chat import Tokenizing
from ._files import Location, write_json, write_tensors
from ._loading import INDEX, WEIGHTS
from ._lora import LoRA, adapted_layers
from ._model import CausalLM

_SHARD_BYTES = 2 * 10**9  # Each is whole in the host's memory as it is written.


def _tensors(model: CausalLM) -> Iterator[tuple[str, Any]]:
    adapted, dtype = adapted_layers(model), model.lm_head.weight.dtype
    changed: dict[str, Any] = {
        name: x for name, x in model.named_modules() if isinstance(x, nn.LinearNF4 | LoRA)
    }
    for name, layer in changed.items():
        if name.endswith(".base_layer"):
            continue
        base = layer.base_layer if name in adapted else layer
        is_quantized = isinstance(base, nn.LinearNF4)
        weight = base.dequantize() if is_quantized else base.weight.numpy()
        if model.fan_in_fan_out and not is_quantized:
            weight = weight.T
        merged = weight + layer.weight_change() if name in adapted else weight
        merged = merged.T if model.fan_in_fan_out else merged
        yield (
            f"{name}.weight",
            np.ascontiguousarray(merged, dtype if is_quantized else weight.dtype),
        )
    for name, parameter in model.named_parameters():
        own = name.replace(".base_layer.", ".")
        if ".lora_" not in name and own.removesuffix(".weight") not in changed:
            yield own, parameter.numpy()


def _shards(model: CausalLM) -> Iterator[dict[str, Any]]:
    shard, size = dict[str, Any](), 0
    for name, values in _tensors(model):
        if shard and size + values.nbytes > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = values, size + values.nbytes
    yield shard


def _write_weights(model: CausalLM, folder: Path) -> None:
    names, total = list[list[str]](), 0
    for shard in _shards(model):
        write_tensors(folder / str(len(names)), shard)
        names.append([*shard])
        total += sum(values.nbytes for values in shard.values())
        shard.clear()
    count = len(names)
    files = [f"model-{1 + i:05}-of-{count:05}.safetensors" for i in range(count)]
    for i, file in enumerate(files if count > 1 else [WEIGHTS]):
        (folder / str(i)).rename(folder / file)
    if count == 1:
        return
    weight_map = {name: file for file, own in zip(files, names, strict=True) for name in own}
    write_json(folder / INDEX, dict(metadata=dict(total_size=total), weight_map=weight_map))


def _generation_config(model: CausalLM, tokenizer: Any) -> dict[str, Any]:
    ends = model.end_tokens()
    of_turns = Tokenizing(tokenizer).end_of_turn() if tokenizer.chat_template else []
    ends = ends + [token for token in of_turns if token not in ends]
    # With this flag, transformers would go back to the ends in config.json.
    settings = {k: x for k, x in model.generation_config.items() if k != "_from_model_config"}
    return settings | dict(eos_token_id=ends[0] if len(ends) == 1 else ends or None)


def save_merged(model: CausalLM, tokenizer: Any, folder: Location) -> None:
    """Write a folder that transformers and `load` take. It replaces a model that is there.

    The weights keep their type, and 4-bit ones get that of the output layer.
    """
    refuse_to_mix(folder)
    folder = Path(folder).expanduser()
    with drafting(folder) as draft:
        _write_weights(model, draft)
        settings = model.config.to_diff_dict() | dict(dtype=model.lm_head.weight.dtype.name)
        write_json(draft / "config.json", settings)
        write_json(draft / "generation_config.json", _generation_config(model, tokenizer))
        tokenizer.save_pretrained(draft)
        written = {path.name for path in draft.iterdir()}
    # Those of an earlier model could be loaded in the place of these.
    for pattern in (WEIGHTS, INDEX, TEMPLATE, "model-*-of-*.safetensors"):
        for path in folder.glob(pattern):
            if path.name not in written:
                path.unlink()
