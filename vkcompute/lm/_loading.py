"""From a model's files to a model on a device, a tensor at a time."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoTokenizer

from .. import Compute, DeviceInfo, nn
from ._adapters import Adapter, base_of
from ._errors import TORCH_ROUTE, InputError, require_setting
from ._files import (
    CONFIG,
    GENERATION_CONFIG,
    RUN_RECORD,
    TEMPLATE,
    TOKENIZER_CONFIG,
    Location,
    find,
    opened_tensors,
    read_json,
    row_reader,
)
from ._models import relatives
from ._models.causal_lm import CausalLM, compute_for
from ._models.gemma4 import Gemma4
from ._models.gpt2 import GPT2
from ._models.layers import LinearNF4, replace
from ._models.llama import Llama
from ._models.lora import install, target_layers
from ._weight_files import (
    INDEX,
    OUTPUT_WEIGHT,
    WEIGHTS,
    StoredNF4,
    Tensor,
    dtype_of,
    matched,
    stored_tensors,
    text_name,
    weight_files,
)

# By transformers' model_type.
FAMILIES: dict[str, Any] = {
    "gemma2": relatives.Gemma2,
    "gemma3_text": relatives.Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4,
    "gpt2": GPT2,
    "granite": relatives.Granite,
    "granitemoehybrid": relatives.Granite4,
    "llama": Llama,
    "ministral": relatives.Mistral,
    "ministral3": relatives.Ministral3,
    "mistral": relatives.Mistral,
    "olmo2": relatives.Olmo,
    "olmo3": relatives.Olmo,
    "phi3": relatives.Phi3,
    "qwen2": relatives.Qwen2,
    "qwen3": relatives.Qwen3,
    "qwen3_5_text": relatives.Qwen3_5,
    "qwen3_moe": relatives.Qwen3Moe,
    "smollm3": relatives.SmolLM3,
}
# Those whose text_config is one of the above, beside towers for images or sound.
_WITH_OTHER_TOWERS = "gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_5"
# The ends of the names of transformers' classes whose weights these take.
_ARCHITECTURES = "ForCausalLM", "ForConditionalGeneration", "Model"
_VOCABULARIES = "tokenizer.json", "vocab.json", "tokenizer.model", "tekken.json"
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    TOKENIZER_CONFIG,
    TEMPLATE,
)


def config_from(settings: dict[str, Any]) -> Any:
    """transformers' config, from a copy that it may edit. Its files have infinity as an object."""
    copy = json.loads(
        json.dumps(settings), object_hook=lambda x: float(x["__float__"]) if "__float__" in x else x
    )
    return AutoConfig.for_model(**copy)


def _require_implemented(settings: dict[str, Any]) -> None:
    kind, names = settings.get("model_type"), settings.get("architectures") or ()
    if kind not in (*FAMILIES, *_WITH_OTHER_TOWERS):
        known = sorted({x.removesuffix("_text") for x in (*FAMILIES, *_WITH_OTHER_TOWERS)})
        raise InputError(
            f"the model's model_type is {kind!r}, which is not implemented. These are: "
            f"{', '.join(known)}. {TORCH_ROUTE}"
        )
    if others := [x for x in names if not x.endswith(_ARCHITECTURES) or "Reward" in x]:
        raise InputError(f"the model is a {others[0]}, which does not generate text. {TORCH_ROUTE}")
    # It names remote code. Phi's is what transformers has taken in as its own.
    if kind != "phi3":
        require_setting("auto_map", settings.get("auto_map") or None, None)
    require_setting("is_causal", settings.get("is_causal", True), True)
    if quantization := settings.get("quantization_config"):
        method = quantization.get("quant_method", "bitsandbytes")
        if quantization.get("load_in_4bit"):
            method += " " + quantization.get("bnb_4bit_quant_type", "fp4")
        if method != "bitsandbytes nf4":
            raise InputError(
                f"the model's quantization_config is for {method}, and only bitsandbytes' 4-bit "
                'nf4 is implemented; load its 16-bit original, and quantize that with "nf4"'
            )


def outline(source: Location) -> CausalLM:
    """The model with the shapes of its weights, for which none have to be downloaded."""
    if (path := find(source, CONFIG)) is None:
        is_run = Path(source, RUN_RECORD).expanduser().is_file()
        advice = ". It holds a run with no result yet, which its command resumes" if is_run else ""
        raise InputError(f"{os.fspath(source)} has no {CONFIG}{advice}")
    _require_implemented(settings := read_json(path))
    try:
        whole = config_from(settings)
    except (StrictDataclassError, ValueError, KeyError) as error:
        raise InputError(f"{path} has a wrong setting: {error}") from error
    folder, path = Path(source).expanduser(), find(source, GENERATION_CONFIG)
    name = str(folder.resolve()) if folder.is_dir() else os.fspath(source)
    config = whole.text_config if whole.model_type in _WITH_OTHER_TOWERS else whole
    require_setting("text model's model_type", config.model_type, *FAMILIES)
    if config.tie_word_embeddings != whole.tie_word_embeddings and (names := _tensor_names(name)):
        config.tie_word_embeddings = OUTPUT_WEIGHT not in map(text_name, names)  # The files decide.
    model: CausalLM = FAMILIES[config.model_type](config)
    model.source, model.whole_config, model.stored_config = name, whole, settings
    model.generation_config = read_json(path) if path else {}
    return model


def _tensor_names(source: str) -> Any:
    """A dict keyed by the stored tensors' names, or None if that would take a download."""
    if Path(source, WEIGHTS).is_file():
        return stored_tensors(source)
    return read_json(index).get("weight_map") if (index := find(source, INDEX)) else None


def is_stored_in_nf4(model: CausalLM) -> bool:
    return bool(model.stored_config.get("quantization_config"))


def nf4_layers(model: CausalLM) -> dict[str, Any]:
    """The layers to keep in 4 bits. If the model is stored in nf4, those that its files have so."""
    spared = (model.stored_config.get("quantization_config") or {}).get("llm_int8_skip_modules")
    ends = [f".{text_name(name)}." for name in spared or ()]
    names = _tensor_names(model.source) if is_stored_in_nf4(model) else None
    if names and not any(".experts." in name and name.endswith(".absmax") for name in names):
        ends.append(".experts.")  # transformers 5 leaves them as they are, and does not say so.
    layers = target_layers(model).items()
    return {name: x for name, x in layers if not any(end in f".{name}." for end in ends)}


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
            model.source, config=model.whole_config, trust_remote_code=False, mistral_format=False
        )
    except ImportError as error:  # A tekken.json alone needs mistral-common.
        raise InputError(
            f"cannot read the tokenizer of {model.source}: {str(error).strip()}"
        ) from error
    if tokenizer.eos_token is None and (ends := model.end_tokens()):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(ends[0])
    return tokenizer


def output_columns(model: CausalLM, count: int) -> Any:
    """The first columns of an outline's output layer, straight from its file."""
    tensors, weights = matched(model), dict(model.named_parameters())
    name = next(x for x in tensors if weights.get(x, model.output_weight) is model.output_weight)
    if isinstance(tensor := tensors[name][0], StoredNF4):
        return tensor.read()[:, :count]
    with opened_tensors(tensor.path) as file:
        return file.get_slice(tensor.name)[:, : min(count, tensor.shape[1])]


def fill(
    model: CausalLM,
    compute: Compute,
    quantize: str | None,
    dtype: Any = None,
    packed_scales: bool = False,
    embedding_rows: int | None = None,
) -> None:
    """Gives an outline its weights. Matrices keep their type, unless there is a `dtype`.

    With `embedding_rows`, the lookup tables stay in their files, and the device has room for that
    many of their rows.
    """
    model.compute, model.stored_as = compute, (stored := matched(model))
    weights = dict(model.named_parameters()) | {OUTPUT_WEIGHT: model.output_weight}
    modules: dict[str, Any] = dict(model.named_modules())
    filled = set[int]()
    quantizable = target_layers(model) if quantize else {}
    for name, parts in stored.items():
        weight, layer = weights[name], modules[own := name.rpartition(".")[0]]
        is_nf4 = isinstance(parts[0], StoredNF4) or not is_stored_in_nf4(model)
        if embedding_rows and layer in model.lookup_tables:
            layer.keep_on_host(row_reader(parts[0].path, parts[0].name), embedding_rows)
            layer.weight.data = compute.zeros(layer.weight.shape, dtype or dtype_of(parts[0]))
        elif own in quantizable and weight is layer.weight and is_nf4:
            blocks = _nf4_blocks(parts, layer, packed_scales)
            replace(model, own, LinearNF4(layer, compute.array(blocks)))
        else:
            values = _joined(parts, weight.shape).astype(dtype_of(parts[0]), copy=False)
            if id(weight) in filled:
                _check_tied(weight, values)
            else:
                weight.data = compute.array(_narrowed(values, dtype))
        filled.add(id(weight))
    model.eval()


def _joined(parts: list[Tensor], shape: tuple[int, ...]) -> Any:
    values = parts[0].read() if len(parts) == 1 else np.concatenate([x.read() for x in parts])
    return values.reshape(shape)


def _nf4_blocks(parts: list[Any], layer: Any, packed_scales: bool) -> Any:
    """A layer's nf4 blocks: bitsandbytes' own where they can be taken, and else made anew."""
    are_whole = len(parts) == 1 or not any(np.prod(x.shape) % 64 for x in parts)
    if all(isinstance(x, StoredNF4) for x in parts) and are_whole and not packed_scales:
        return np.concatenate([x.blocks() for x in parts])
    values = _joined(parts, layer.weight.shape)
    values = values.T if layer.fan_in_fan_out else values
    return nn.LinearNF4(values, packed_scales=packed_scales).blocks.numpy()


def _narrowed(values: Any, dtype: Any) -> Any:
    """A matrix in this type, unless it has a value beyond its range. Others stay as they are."""
    if dtype is None or values.ndim < 2:
        return values
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype, copy=False)
    return narrow if narrow is values or np.isfinite(narrow).all() else values


def _check_tied(parameter: Any, values: Any) -> None:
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
    quantization that it was trained with, and a model that is stored in nf4 stays so, unless
    `quantize` is "nf4" or "none".
    """
    if quantize not in (None, "nf4", "none"):
        raise ValueError(f'quantize must be None, "nf4" or "none", not {quantize!r}')
    compute = compute_for(device)
    model, lora = outline_with_adapter(name_or_folder, adapter)
    tokenizer = load_tokenizer(model)
    usual = "nf4" if is_stored_in_nf4(model) else lora.quantize if lora else None
    quantize = None if quantize == "none" else quantize or usual
    fill(model, compute, quantize, packed_scales=lora is not None and lora.packed_scales)
    if lora is not None:
        lora.check_base_weights(weight_files(model.source))
        install(model, lora.layers_for(model))
        lora.change_tokenizer(model, tokenizer)
    return model, tokenizer
