"""From a model's files to a model on a device, a tensor at a time."""

import os
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoTokenizer

from .. import Compute, DeviceInfo, Parameter, nn
from ._adapters import Adapter, base_of
from ._errors import InputError
from ._files import CONFIG, TEMPLATE, Location, find, opened_tensors, read_json, row_reader
from ._models.causal_lm import CausalLM, compute_for, require_setting
from ._models.gpt2 import GPT2
from ._models.layers import replace
from ._models.llama import Llama
from ._models.lora import install, target_layers

# By model_type: our class, and the names of transformers' classes whose weights it takes.
_FAMILIES: dict[str, tuple[Any, list[str]]] = {
    "gpt2": (GPT2, ["GPT2LMHeadModel", "GPT2Model"]),
    **{
        name.lower(): (Llama, [f"{name}ForCausalLM", f"{name}Model"])
        for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
    },
}
# Older files also hold these, which follow from the configuration.
_DERIVED = ".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_VOCABULARIES = "tokenizer.json", "vocab.json", "tokenizer.model", "tekken.json"
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    TEMPLATE,
)


def config_from(settings: dict[str, Any]) -> Any:
    return AutoConfig.for_model(**deepcopy(settings))  # It edits nested settings.


def outline(source: Location) -> CausalLM:
    """The model with the shapes of its weights, for which none have to be downloaded."""
    if (path := find(source, CONFIG)) is None:
        is_run = Path(source, "run.json").expanduser().is_file()
        advice = ". It holds a run with no result yet, which its command resumes" if is_run else ""
        raise InputError(f"{os.fspath(source)} has no {CONFIG}{advice}")
    settings = read_json(path)
    require_setting("model_type", settings.get("model_type"), *_FAMILIES)
    family, architectures = _FAMILIES[settings["model_type"]]
    for name in settings.get("architectures") or ():
        require_setting("architecture", name, *architectures)
    if settings.get("quantization_config"):
        raise InputError(
            "the model has a quantization_config, which is not implemented; load its 16-bit "
            'original, and quantize that with "nf4"'
        )
    require_setting("auto_map", settings.get("auto_map") or None, None)  # It names remote code.
    require_setting("is_causal", settings.get("is_causal", True), True)
    try:
        config = config_from(settings)
    except (StrictDataclassError, ValueError, KeyError) as error:
        raise InputError(f"{path} has a wrong setting: {error}") from error
    model: CausalLM = family(config)
    folder, path = Path(source).expanduser(), find(source, "generation_config.json")
    model.source = str(folder.resolve()) if folder.is_dir() else os.fspath(source)
    model.stored_config = settings
    model.generation_config = read_json(path) if path else {}
    return model


def outline_with_adapter(
    source: Location, adapter: Location | None
) -> tuple[CausalLM, Adapter | None]:
    """The source may be an adapter, which names its model."""
    if base := base_of(source):
        if adapter is not None:
            raise InputError(f"{os.fspath(source)} is an adapter, so it cannot take another")
        source, adapter = base, source
    model = outline(source)
    return model, None if adapter is None else Adapter(adapter, model)


def load_tokenizer(model: CausalLM) -> Any:
    # Without its files, transformers would make up an empty one.
    if not any(find(model.source, name) for name in _VOCABULARIES):
        raise InputError(f"{model.source} has no tokenizer.json")
    # With mistral-common installed, transformers would give a kind that takes no chat template.
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            model.source, config=model.config, trust_remote_code=False, mistral_format=False
        )
    except ImportError as error:  # A tekken.json alone needs mistral-common.
        raise InputError(
            f"cannot read the tokenizer of {model.source}: {str(error).strip()}"
        ) from error
    if tokenizer.eos_token is None and (ends := model.end_tokens()):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(ends[0])
    return tokenizer


def weight_files(source: str) -> list[Path]:
    if path := find(source, WEIGHTS):
        return [path]
    if (index := find(source, INDEX)) is None:
        raise InputError(
            f"{source} has no {WEIGHTS}. Other formats, such as the pickle in a .bin file, are "
            "never loaded"
        )
    paths = []
    for name in sorted(set(read_json(index).get("weight_map", {}).values())):
        if Path(name).name != name or (path := find(source, name)) is None:
            raise InputError(f"{index} names {name}, which is not a file beside it")
        paths.append(path)
    return paths


def _matched(model: CausalLM, paths: list[Path]) -> dict[Path, dict[str, Parameter]]:
    """The parameter for each tensor of each file. It reads only their headers."""
    parameters = dict(model.named_parameters()) | {"lm_head.weight": model.output_weight}
    found: dict[Path, dict[str, Parameter]] = {path: {} for path in paths}
    for path in paths:
        with opened_tensors(path) as file:
            for name in [name for name in file.offset_keys() if not name.endswith(_DERIVED)]:
                parameter = parameters.get(name, parameters.get(model.prefix + name))
                if parameter is None:
                    raise InputError(f"{path} has {name}, which is no weight of this model")
                header = file.get_slice(name)
                require_setting(f"type of {name}", header.get_dtype(), "F32", "F16", "BF16")
                if (shape := tuple(header.get_shape())) != parameter.shape:
                    raise InputError(
                        f"{name} has shape {shape} in {path}, and {parameter.shape} in config.json"
                    )
                found[path][name] = parameter
    given = {id(parameter) for own in found.values() for parameter in own.values()}
    if missing := [name for name, parameter in parameters.items() if id(parameter) not in given]:
        raise InputError(f"{model.source} lacks {len(missing)} weights, such as {missing[0]}")
    return found


def output_columns(model: CausalLM, count: int) -> Any:
    """The first columns of an outline's output layer, straight from its file."""
    for path, parameters in _matched(model, weight_files(model.source)).items():
        for name in (name for name, x in parameters.items() if x is model.output_weight):
            with opened_tensors(path) as file:
                return file.get_slice(name)[:, : min(count, model.dimensions.width)]
    raise AssertionError("_matched finds every weight")


def fill(
    model: CausalLM,
    compute: Compute,
    quantize: str | None,
    dtype: Any = None,
    packed_scales: bool = False,
    embedding_rows: int | None = None,
) -> None:
    """Gives an outline its weights. Matrices keep their type, unless there is a `dtype`.

    With `embedding_rows`, the embedding stays in its file, and the device has room for that many.
    """
    layers, embedding = target_layers(model) if quantize else {}, model.embedding
    quantized, filled = {id(x.weight): name for name, x in layers.items()}, set[int]()
    model.compute = compute
    for path, parameters in _matched(model, weight_files(model.source)).items():
        for name, parameter in parameters.items():
            if embedding_rows and parameter is embedding.weight:
                embedding.read_rows = row_reader(path, name)
                embedding.keep_rows(embedding_rows)
                stored = embedding.read_rows([0]).dtype
                embedding.weight.data = compute.zeros(embedding.weight.shape, dtype or stored)
                continue
            # While a file is open, all that has been read of it counts as this process's memory.
            with opened_tensors(path) as file:
                values = file.get_tensor(name)
            if id(parameter) in filled:
                _check_tied(parameter, values)
            elif own := quantized.get(id(parameter)):
                values = values.T if layers[own].fan_in_fan_out else values
                layer = nn.LinearNF4(values, packed_scales=packed_scales)
                layer.to(compute).bias = layers[own].bias
                replace(model, own, layer)
            else:
                parameter.data = compute.array(_narrowed(values, dtype))
            filled.add(id(parameter))
    model.eval()


def _narrowed(values: Any, dtype: Any) -> Any:
    """A matrix with a value beyond the type's range stays as it is."""
    if dtype is None or values.ndim < 2:
        return values
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype, copy=False)
    return narrow if narrow is values or np.isfinite(narrow).all() else values


def _check_tied(parameter: Parameter, values: Any) -> None:
    if not np.array_equal(parameter.numpy(), values.astype(parameter.dtype)):
        raise InputError(
            "config.json sets tie_word_embeddings, but the files have different weights for the "
            "embedding and the output layer; set it to false"
        )


def load(
    name_or_folder: Location,
    device: str | DeviceInfo | Compute | None = None,
    quantize: str | None = None,
    adapter: Location | None = None,
) -> tuple[CausalLM, Any]:
    """A model, in eval mode, and its tokenizer, from a folder or by their name on the hub.

    `quantize="nf4"` keeps the linear layers of its blocks in 4 bits. `adapter` is the folder or
    name of a LoRA adapter, ours or peft's, which may also stand for the model. An adapter gets the
    quantization that it was trained with, unless `quantize` is "nf4" or "none".
    """
    if quantize not in (None, "nf4", "none"):
        raise ValueError(f'quantize must be None, "nf4" or "none", not {quantize!r}')
    compute = compute_for(device)
    model, lora = outline_with_adapter(name_or_folder, adapter)
    tokenizer = load_tokenizer(model)
    quantize = None if quantize == "none" else quantize or (lora.quantize if lora else None)
    fill(model, compute, quantize, packed_scales=lora is not None and lora.packed_scales)
    if lora is not None:
        lora.check_base_weights(weight_files(model.source))
        install(model, lora.layers_for(model))
        lora.change_tokenizer(model, tokenizer)
    return model, tokenizer
