"""The tensors in a model's files, and which of the model's weights each of them holds."""

import json
import re
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .. import Parameter
from ._errors import InputError, require_setting
from ._files import find, opened_tensors, read_json
from ._models.causal_lm import CausalLM
from ._models.layers import Linear

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
OUTPUT_WEIGHT = "lm_head.weight"
_FLOATS = dict(F32=np.float32, F16=np.float16, BF16=ml_dtypes.bfloat16)
# Older files also hold these, which follow from the configuration.
_DERIVED = ".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"
# Where a model with other towers has its text model: as transformers 5 names it, and as 4 did.
_TEXT_MODEL = re.compile(r"^(model\.language_model\.(model\.)?|language_model\.model\.)")
_NF4_STATE = ".quant_state.bitsandbytes__nf4"
_NF4_PARTS = _NF4_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"
_NF4_BLOCK = 64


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


class Stored(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    type: str  # as safetensors names it

    def read(self) -> Any:
        # While a file is open, all that has been read of it counts as this process's memory.
        with opened_tensors(self.path) as file:
            return file.get_tensor(self.name)


class StoredNF4(NamedTuple):
    """A weight as bitsandbytes saves it: codes, and tensors beside them for the scales."""

    codes: Stored
    parts: dict[str, Stored]  # by the ends of their names
    state: dict[str, Any]

    @property
    def name(self) -> str:
        return self.codes.name

    @property
    def path(self) -> Path:
        return self.codes.path

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.state["shape"])

    @property
    def type(self) -> str:
        return dict(bfloat16="BF16", float16="F16").get(self.state["dtype"], "F32")

    def _codes_and_scales(self) -> tuple[Any, Any]:
        """A byte has two codes, the first in its high bits."""
        scales, count = self.parts[".absmax"].read(), -(-prod(self.shape) // _NF4_BLOCK)
        if "nested_offset" in self.state:  # The scales are quantized in turn.
            outer = self.parts[".nested_absmax"].read().repeat(self.state["nested_blocksize"])
            scales = self.parts[".nested_quant_map"].read()[scales] * outer[: len(scales)]
            scales += np.float32(self.state["nested_offset"])
        codes = self.codes.read().reshape(-1).view(np.uint8)
        if scales.shape != (count,) or len(codes) != -(-prod(self.shape) // 2):
            raise InputError(f"the codes and scales of {self.name} do not fit its shape")
        codes = np.pad(codes, (0, count * _NF4_BLOCK // 2 - len(codes)))
        return codes.reshape(count, -1), scales.astype(np.float32)[:, None]

    def blocks(self) -> Any:
        """The same numbers, as `nn.LinearNF4` holds them."""
        codes, scales = self._codes_and_scales()
        return np.hstack([(codes >> 4 | codes << 4).view(np.int32), scales.view(np.int32)])

    def read(self) -> Any:
        codes, scales = self._codes_and_scales()
        values = self.parts[".quant_map"].read()[np.stack([codes >> 4, codes & 15], 2)]
        values = (values.reshape(len(codes), -1) * scales).reshape(-1)[: prod(self.shape)]
        return values.reshape(self.shape)


Tensor = Stored | StoredNF4


def dtype_of(tensor: Tensor) -> Any:
    """For 4 bits, that of the weight which was quantized."""
    return np.dtype(_FLOATS[tensor.type])


def stored_tensors(source: str) -> dict[str, Tensor]:
    plain: dict[str, Stored] = {}
    for path in weight_files(source):
        with opened_tensors(path) as file:
            for name in file.offset_keys():
                header = file.get_slice(name)
                plain[name] = Stored(path, name, tuple(header.get_shape()), header.get_dtype())
    quantized = {}
    for name in [x.removesuffix(_NF4_STATE) for x in plain if x.endswith(_NF4_STATE)]:
        parts = {end: plain.pop(name + end) for end in _NF4_PARTS if name + end in plain}
        state = json.loads(parts[_NF4_STATE].read().tobytes())
        require_setting(f"blocksize of {name}", state["blocksize"], _NF4_BLOCK)
        if name not in plain or len(parts) < (5 if "nested_offset" in state else 3):
            raise InputError(f"{source} lacks some of the tensors of the 4-bit weight {name}")
        quantized[name] = StoredNF4(plain[name], parts, state)
    return {name: x for name, x in (plain | quantized).items() if not name.endswith(_DERIVED)}


def text_name(name: str) -> str:
    """Without the part that a model with other towers adds."""
    return _TEXT_MODEL.sub("model.", name).removeprefix("language_model.")


def _forms(model: CausalLM) -> Iterator[tuple[str, Parameter, list[dict[str, tuple[int, ...]]]]]:
    """Each weight, with the ways to store it: the names and shapes of its rows' parts."""
    layers = dict(model.named_modules())
    weights = dict(model.named_parameters()) | {OUTPUT_WEIGHT: model.output_weight}
    for name, weight in weights.items():
        layer = layers[own := name.rpartition(".")[0]]
        if not (isinstance(layer, Linear) and layer.groups):
            yield name, weight, [{name: weight.shape}]
            continue
        experts, _, joined = own.rpartition(".")
        kinds = ["gate_proj", "up_proj"] if joined == "gate_up_proj" else [joined]
        shape = layer.out_features // layer.groups, layer.in_features
        each: tuple[int, ...] = (shape[0] // len(kinds), shape[1])
        apart = {f"{experts}.{i}.{x}.weight": each for i in range(layer.groups) for x in kinds}
        yield name, weight, [{own: (layer.groups, *shape)}, apart]


def matched(model: CausalLM) -> dict[str, list[Tensor]]:
    """The tensors for each weight of an outline. A tied output layer may have none."""
    left = {}
    for name, tensor in stored_tensors(model.source).items():
        if model.has_other_towers and "language_model." not in name and name != OUTPUT_WEIGHT:
            continue
        name = text_name(name)
        is_bare = name != OUTPUT_WEIGHT and not name.startswith(model.prefix)
        left[model.prefix + name if is_bare else name] = tensor
    found, missing = dict[str, list[Tensor]](), dict[str, Parameter]()
    for name, weight, forms in _forms(model):
        if (form := next((x for x in forms if x.keys() <= left.keys()), None)) is None:
            missing[name] = weight
            continue
        found[name] = [left.pop(part) for part in form]
        for tensor, shape in zip(found[name], form.values(), strict=True):
            require_setting(f"type of {tensor.name}", tensor.type, *_FLOATS)
            if tensor.shape != shape:
                raise InputError(
                    f"{tensor.name} has shape {tensor.shape} in {tensor.path}, and {shape} in "
                    "config.json"
                )
    for name, tensor in left.items():
        if not model.ignores(name):
            raise InputError(f"{tensor.path} has {tensor.name}, which is no weight of this model")
    given = {id(weight) for name, weight, _ in _forms(model) if name in found}
    if lacking := [name for name, weight in missing.items() if id(weight) not in given]:
        raise InputError(f"{model.source} lacks {len(lacking)} weights, such as {lacking[0]}")
    return found
