"""Saving a whole model as transformers does, with any adapter added to its weights."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..._base.files import drafting
from .._adapters import refuse_to_mix
from .._data.tokenizing import Tokenizing
from .._errors import InputError
from .._files import (
    CONFIG,
    GENERATION_CONFIG,
    TEMPLATE,
    TOKENIZER_CONFIG,
    Location,
    find,
    read_json,
    write_json,
    write_tensors,
)
from .._loading import TOKENIZER_FILES, config_from, load_tokenizer
from .._models.causal_lm import CausalLM
from .._models.layers import LoRA
from .._weight_files import INDEX, WEIGHTS, StoredNF4, dtype_of, stored_tensors
from .weights import merged_weights

_SHARD_BYTES = 2 * 10**9  # Each is whole in the host's memory as it is written.
_NAMED_TEMPLATES = "additional_chat_templates"
_PROCESSOR_FILES = [f"{x}processor_config.json" for x in ("", "pre", "video_pre")]


def _as_stored(model: CausalLM) -> Iterator[tuple[str, Any]]:
    """With the names and shapes of the base's files, and with what else those hold."""
    stored = model.stored_as
    for name, weight in merged_weights(model).items():
        values = np.ascontiguousarray(weight.read(), weight.dtype)
        if parts := stored.get(name):
            for part, own in zip(parts, np.split(values, len(parts)), strict=True):
                yield part.name, own.reshape(part.shape)
        else:  # An output layer that training has untied, or a model that was never loaded.
            is_nested = any(x[0].name.startswith("language_model.") for x in stored.values())
            yield f"language_model.{name}" if is_nested else name, values
    if model.has_other_towers:
        if _is_gone(model):
            raise InputError(f"{model.source} has gone, and with it the model's other towers")
        used = {part.name for parts in stored.values() for part in parts}
        for name, tensor in stored_tensors(model.source).items():
            if name not in used:
                is_nf4 = isinstance(tensor, StoredNF4)
                yield name, tensor.read().astype(dtype_of(tensor)) if is_nf4 else tensor.read()


def _is_gone(model: CausalLM) -> bool:
    return Path(model.source).is_absolute() and not Path(model.source).is_dir()


def _shards(model: CausalLM) -> Iterator[dict[str, Any]]:
    shard, size = dict[str, Any](), 0
    for name, values in _as_stored(model):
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


def _config(model: CausalLM) -> dict[str, Any]:
    """The base's config.json with any changes. Other programs misread what transformers writes."""
    # Its weights are plain now, and the folder does not get the code that an auto_map names.
    dropped = "quantization_config", "auto_map"
    settings = {name: x for name, x in model.stored_config.items() if name not in dropped}
    stored, current = config_from(settings).get_text_config().to_dict(), model.config.to_dict()
    names = (name for name in current if name[0] != "_" and name not in dropped)
    changes = {name: current[name] for name in names if current[name] != stored.get(name)}
    is_tied = model.config.tie_word_embeddings
    if is_tied and isinstance(model.lm_head, LoRA):
        is_tied = changes["tie_word_embeddings"] = False
    if not model.has_other_towers:
        return settings | changes
    text = settings.get("text_config", {}) | changes
    return settings | dict(text_config=text, tie_word_embeddings=is_tied)


def _generation_config(model: CausalLM, tokenizer: Any) -> dict[str, Any]:
    """The contents of generation_config.json, with every token at which `generate` stops."""
    listed, settings = model.end_tokens(), model.generation_config
    ends = [*dict.fromkeys(listed + Tokenizing(tokenizer).ends(bool(tokenizer.chat_template)))]
    if ends == listed and "eos_token_id" in settings:
        return settings
    # With this flag, transformers would go back to the ends in config.json.
    settings = {name: x for name, x in settings.items() if name != "_from_model_config"}
    return settings | dict(eos_token_id=ends[0] if len(ends) == 1 else ends or None)


def _write_tokenizer(model: CausalLM, tokenizer: Any, folder: Path) -> None:
    """The base's own files, unless its tokens have been changed or its folder has gone."""
    base = None if _is_gone(model) else load_tokenizer(model)
    if base is None or any(
        getattr(base, name) != getattr(tokenizer, name) for name in ("vocab", "special_tokens_map")
    ):
        tokenizer.save_pretrained(folder)
        return
    named = base.chat_template if isinstance(base.chat_template, dict) else ()
    is_same = tokenizer.chat_template == base.chat_template
    for name in (*TOKENIZER_FILES, *(f"{_NAMED_TEMPLATES}/{x}.jinja" for x in named)):
        if (is_same or not name.endswith(".jinja")) and (path := find(model.source, name)):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
    if not is_same:
        path, templates = folder / TOKENIZER_CONFIG, tokenizer.chat_template
        if isinstance(templates, dict):
            templates = [dict(name=name, template=x) for name, x in templates.items()]
        elif templates:
            (folder / TEMPLATE).write_text(templates, "utf-8", newline="\n")
        # Older programs look only here.
        write_json(path, (read_json(path) if path.exists() else {}) | dict(chat_template=templates))


def save_merged(model: CausalLM, tokenizer: Any, folder: Location) -> None:
    """Write a folder that transformers and `load` take. It replaces a model that is there.

    The weights keep their type, and 4-bit ones get that of the output layer.
    """
    refuse_to_mix(folder)
    folder = Path(folder).expanduser()
    with drafting(folder) as draft:
        _write_tokenizer(model, tokenizer, draft)
        _write_weights(model, draft)
        for name in _PROCESSOR_FILES if model.has_other_towers else ():
            if path := find(model.source, name):
                shutil.copyfile(path, draft / name)
        write_json(draft / CONFIG, _config(model))
        write_json(draft / GENERATION_CONFIG, _generation_config(model, tokenizer))
        written = {path.relative_to(draft) for path in draft.rglob("*")}
    # Those of an earlier model could be loaded in the place of these.
    stale = (
        WEIGHTS,
        INDEX,
        "model-*-of-*.safetensors",
        *TOKENIZER_FILES,
        *_PROCESSOR_FILES,
        f"{_NAMED_TEMPLATES}/*.jinja",
    )
    for path in (path for pattern in stale for path in [*folder.glob(pattern)]):
        if path.relative_to(folder) not in written:
            path.unlink()
