"""A model as one GGUF file, for llama.cpp and the programs that are built on it."""

from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from ..._base.files import drafting
from .._errors import InputError
from .._files import Location
from .._models.causal_lm import CausalLM
from .._reporting import progress
from .gguf_architectures import Export
from .gguf_tokenizer import GGUFTokenizer
from .weights import Weight

_FILE_TYPES = {
    Type.F16: gguf.LlamaFileType.MOSTLY_F16,
    Type.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    Type.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
    Type.Q4_0: gguf.LlamaFileType.MOSTLY_Q4_0,
}
_BLOCK = 32  # weights of a row that share a scale
_IN_FLOAT32 = "position_embd", "ffn_gate_inp", "ssm_conv1d"  # as llama.cpp wants these matrices


def _type_for(name: str, weight: Weight, narrow: Type, chosen: Type) -> Type:
    if len(weight.shape) == 1 or any(part in name for part in _IN_FLOAT32):
        return Type.F32
    if weight.shape[-1] % _BLOCK:
        return narrow
    # The embedding and the output layer lose the most in 4 bits.
    return Type.Q8_0 if chosen == Type.Q4_0 and not name.startswith("blk.") else chosen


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
    export = Export(model)
    writer = export.writer
    GGUFTokenizer(model, tokenizer).write_to(writer)
    writer.add_file_type(_FILE_TYPES[chosen])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    narrow = chosen if chosen in (Type.F16, Type.BF16) else narrow
    tensors = [(*item, _type_for(*item, narrow, chosen)) for item in export.weights.items()]
    for name, weight, type_ in tensors:
        shape = gguf.quant_shape_to_byte_shape(weight.shape, type_)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), type_)
    with drafting(path.parent) as draft, closing(writer):
        writer.write_header_to_file(draft / path.name)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in progress(iterable=tensors, unit=" tensors", delay=1, leave=False):
            writer.write_tensor_data(_converted(*tensor))
