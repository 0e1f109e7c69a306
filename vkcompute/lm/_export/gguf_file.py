"""A model as one GGUF file, for llama.cpp and the programs that are built on it."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from ..._base.files import drafting
from .._errors import InputError
from .._files import Location
from .._models.causal_lm import CausalLM
from .._models.gpt2 import GPT2
from .._models.llama import Llama, unscaled_frequencies
from .._reporting import log, progress
from .gguf_tokenizer import GGUFTokenizer
from .weights import Weight, merged_weights

_FILE_TYPES = {
    Type.F16: gguf.LlamaFileType.MOSTLY_F16,
    Type.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    Type.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
    Type.Q4_0: gguf.LlamaFileType.MOSTLY_Q4_0,
}
_BLOCK = 32  # weights of a row that share a scale


def _refuse(what: str) -> None:
    raise InputError(f"llama.cpp cannot run this model, which has {what}")


def _changed(weight: Weight, change: Callable[[Any], Any], shape: tuple[int, ...] = ()) -> Weight:
    return Weight(shape or weight.shape, weight.dtype, lambda: change(weight.read()))


def _interleaved(values: Any, head_size: int) -> Any:
    """Rotary positions pair the two halves of a head here, and neighbours in llama.cpp's Llama."""
    return (
        values.reshape(-1, 2, head_size // 2, *values.shape[1:])
        .swapaxes(1, 2)
        .reshape(values.shape)
    )


def _describe_llama(model: Llama, writer: gguf.GGUFWriter, weights: dict[str, Weight]) -> None:
    config, size, rope = model.config, model.dimensions, model.config.rope_parameters
    is_llama = model.gguf_architecture == "llama"
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(size.head_size)
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] != "default":
        if not is_llama:
            _refuse(f"the rope_type {rope['rope_type']}")
        factors = unscaled_frequencies(rope, size.head_size) / model.frequencies
        weights["rope.freqs.weight"] = Weight(factors.shape, np.float32, lambda: factors)
    if config.model_type == "qwen3" and config.attention_bias:
        _refuse("attention_bias")
    if config.model_type == "qwen2" and size.heads * size.head_size != size.width:
        _refuse("a head_dim of its own")
    for name, weight in weights.items():
        if is_llama and name.split(".")[-2] in ("q_proj", "k_proj"):
            weights[name] = _changed(weight, partial(_interleaved, head_size=size.head_size))


def _with_queries_times(values: Any, factor: float) -> Any:
    values = values.astype(np.float32)
    values[..., : values.shape[-1] // 3] *= factor
    return values


def _describe_gpt2(model: GPT2, writer: gguf.GGUFWriter, weights: dict[str, Weight]) -> None:
    if model.config.activation_function == "gelu":
        _refuse("the exact gelu, and not gelu_new")
    writer.add_layer_norm_eps(model.config.layer_norm_epsilon)
    for index, block in enumerate(model.transformer.h):
        # llama.cpp has only the usual scale, so any other goes into the queries.
        scaled = partial(
            _with_queries_times, factor=block.attn.scale * model.dimensions.head_size**0.5
        )
        for name in (f"transformer.h.{index}.attn.c_attn.{x}" for x in ("weight", "bias")):
            weights[name] = _changed(weights[name], scaled)
    for name, weight in weights.items():
        if name.startswith("transformer.h.") and len(weight.shape) == 2:
            weights[name] = _changed(weight, np.transpose, weight.shape[::-1])


_DESCRIBERS: dict[type, Callable[..., None]] = {Llama: _describe_llama, GPT2: _describe_gpt2}


def _describe(model: CausalLM, writer: gguf.GGUFWriter, weights: dict[str, Weight]) -> None:
    """Writes its settings, and changes the weights to llama.cpp's arrangement."""
    size = model.dimensions
    longest = min([size.longest, *filter(None, size.windows)])
    if longest < size.longest:
        log.warning(
            "llama.cpp has no sliding window for this model, so the file's context is the "
            "window, %s tokens.",
            f"{longest:,}",
        )
    writer.add_name(PurePath(model.source).name)
    writer.add_vocab_size(model.config.vocab_size)
    writer.add_context_length(longest)
    writer.add_block_count(len(size.windows))
    writer.add_embedding_length(size.width)
    writer.add_feed_forward_length(size.mlp_width)
    writer.add_head_count(size.heads)
    writer.add_head_count_kv(size.key_heads)
    writer.add_key_length(size.head_size)
    writer.add_value_length(size.head_size)
    _DESCRIBERS[type(model)](model, writer, weights)


def _tensors(
    model: CausalLM, weights: dict[str, Weight], narrow: Type, chosen: Type
) -> Iterator[tuple[str, Weight, Type]]:
    """By GGUF's names, each with the type that it is written in."""
    architecture = {name: x for x, name in gguf.MODEL_ARCH_NAMES.items()}[model.gguf_architecture]
    names = gguf.get_tensor_name_map(architecture, len(model.dimensions.windows))
    for own, weight in weights.items():
        name = names[own.rpartition(".")[0]] + "." + own.rpartition(".")[2]
        if len(weight.shape) == 1 or name.startswith("position_embd"):
            yield name, weight, Type.F32
        elif weight.shape[1] % _BLOCK:
            yield name, weight, narrow
        else:  # The embedding and the output layer lose the most in 4 bits.
            is_spared = chosen == Type.Q4_0 and not name.startswith("blk.")
            yield name, weight, Type.Q8_0 if is_spared else chosen


def _converted(name: str, weight: Weight, type_: Type) -> Any:
    values = np.ascontiguousarray(weight.read(), np.float32)
    if not np.isfinite([values.min(), values.max()]).all():
        raise InputError(f"{name} is not finite, so the model's weights or adapter are damaged")
    if type_ == Type.F16 and max(-values.min(), values.max()) > np.finfo(np.float16).max:
        raise InputError(f"{name} is too large for float16; add --quantize bf16")
    return gguf.quantize(values, type_)


def _chosen_type(quantize: str | None) -> Type | None:
    types = {x.name.lower(): x for x in _FILE_TYPES}
    if quantize is not None and str(quantize).lower() not in types:
        raise InputError(f"--quantize must be one of {', '.join(types)}, not {quantize!r}")
    return None if quantize is None else types[quantize.lower()]


def save_gguf(model: CausalLM, tokenizer: Any, path: Location, quantize: str | None = None) -> None:
    """Write the model, with any adapter added to it, and its tokenizer and chat template.

    The weights take 16 bits, unless `quantize` is "q8_0" or "q4_0". It replaces any such file.
    """
    narrow = Type.BF16 if model.output_weight.dtype.name == "bfloat16" else Type.F16
    chosen, path = _chosen_type(quantize) or narrow, Path(path).expanduser()
    if path.is_dir():
        raise InputError(
            f"{path} is a folder; give the name of a file, such as {path / 'model.gguf'}"
        )
    writer, weights = gguf.GGUFWriter(None, model.gguf_architecture), merged_weights(model)
    _describe(model, writer, weights)
    GGUFTokenizer(model, tokenizer).write_to(writer)
    writer.add_file_type(_FILE_TYPES[chosen])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    tensors = [
        *_tensors(model, weights, chosen if chosen in (Type.F16, Type.BF16) else narrow, chosen)
    ]
    for name, weight, type_ in tensors:
        shape = gguf.quant_shape_to_byte_shape(weight.shape, type_)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), type_)
    with drafting(path.parent) as draft, closing(writer):
        writer.write_header_to_file(draft / path.name)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in progress(iterable=tensors, unit=" tensors", delay=1, leave=False):
            writer.write_tensor_data(_converted(*tensor))
