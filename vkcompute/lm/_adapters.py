"""LoRA adapters in peft's format."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from math import sqrt
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from .. import nn
from .._base.files import drafting
from ._errors import InputError
from ._files import (
    ADAPTER_CONFIG,
    CONFIG,
    RUN_RECORD,
    TEMPLATE,
    TOKENIZER_CONFIG,
    Location,
    find,
    fingerprint,
    opened_tensors,
    read_json,
    write_json,
    write_tensors,
)
from ._models.causal_lm import CausalLM
from ._models.layers import LoRA, Router
from ._models.lora import adapted_layers, linear_layers
from ._reporting import log
from ._weight_files import text_name

_WEIGHTS = "adapter_model.safetensors"
_PACKED = "nf4 with packed scales"
# peft saves this beside the factors of the output layer.
_OUTPUT_WEIGHT = "base_model.model.lm_head.base_layer.weight"
_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# These are read, follow from the tensors, or change no result. Any other setting must be off.
_UNDERSTOOD = """
    alpha_pattern auto_mapping base_model_name_or_path ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode layers_pattern layers_to_transform lora_alpha
    lora_dropout megatron_core peft_version qalora_group_size r rank_pattern revision
    target_modules target_parameters use_rslora"""
# The other ways to start an adapter, such as PiSSA, also change the weights under it.
_IMPLEMENTED: dict[str, list[Any]] = dict(
    peft_type=["LORA"],
    task_type=["CAUSAL_LM"],
    bias=["none"],
    init_lora_weights=[True, "gaussian", "eva", "orthogonal"],
)


def base_of(source: Location) -> str | None:
    """The model that an adapter was trained on. None if the source is no adapter."""
    if find(source, CONFIG) or (path := find(source, ADAPTER_CONFIG)) is None:
        return None
    base = read_json(path).get("base_model_name_or_path")
    if not isinstance(base, str) or not base or (os.path.isabs(base) and not os.path.isdir(base)):
        raise InputError(
            f"the model of the adapter {os.fspath(source)} is {base!r}, which is not here; "
            f"name the model, and add --adapter {os.fspath(source)}"
        )
    return base


def _record_of_run(source: Location) -> dict[str, Any]:
    """Of the run whose folder this is, or whose `best` or checkpoint. Empty for other adapters."""
    folder = Path(source).expanduser()
    is_inside = re.fullmatch(r"best|resume-\d+", folder.name)
    path = (folder.parent if is_inside else folder) / RUN_RECORD
    return read_json(path) if path.is_file() else {}


class Adapter:
    """One that has been read, and checked against the outline of a model."""

    def __init__(self, source: Location, model: CausalLM) -> None:
        config, weights, template = (find(source, x) for x in (ADAPTER_CONFIG, _WEIGHTS, TEMPLATE))
        if config is None or weights is None:
            raise InputError(f"{os.fspath(source)} has no {_WEIGHTS if config else ADAPTER_CONFIG}")
        self._settings, self._full_name = read_json(config), partial(_full_name, model)
        for name, value in self._settings.items():
            if (
                value
                and name not in _UNDERSTOOD.split()
                and value not in _IMPLEMENTED.get(name, [])
            ):
                raise InputError(f"the adapter's {name} is {value!r}, which is not implemented")
        record = _record_of_run(source)
        self.weights, self._run = weights, record.get("identity", {})
        self._base_digest = record.get("weights")
        # Other trainers save their tokenizer beside the adapter.
        self._tokenizer = read_json(path) if (path := find(source, TOKENIZER_CONFIG)) else {}
        if template:
            self._tokenizer["chat_template"] = template.read_text("utf-8-sig")
        self._factors: dict[str, dict[str, Any]] = {}
        layers = linear_layers(model)
        with opened_tensors(weights) as file:
            # That of the weights which it has learnt to go with.
            quantization = (file.metadata() or {}).get("quantization")
            self.packed_scales = quantization == _PACKED
            # A run of format 1 has it only in its record.
            self.quantize = "nf4" if quantization else self._run.get("--quantize")
            for key in file.offset_keys():
                if key == _OUTPUT_WEIGHT:
                    continue
                match, values = _KEY.fullmatch(key), file.get_tensor(key)
                if match and (name := self._own_name(match[1])) in layers:
                    self._factors.setdefault(name, {})[match[2]] = values
                elif re.search(r"\.experts\.\d+\.", key):
                    raise InputError(
                        f"{weights} has a LoRA layer for each expert, as with transformers 4. Load "
                        "it with peft and transformers 5, and save it again"
                    )
                # Training on text leaves the factors of another tower at 0.
                elif not (match and _is_of_another_tower(model, match[1])) or (
                    match[2] == "B" and values.any()
                ):
                    raise InputError(
                        f"{weights} has {key}, which is no LoRA factor of a layer of this model"
                    )
        if not self._factors:
            raise InputError(f"{weights} holds no tensors")
        for name, factors in self._factors.items():
            shapes, rank = (
                {k: x.shape for k, x in factors.items()},
                self._layer_setting("r", "rank", name),
            )
            layer, groups = layers[name], layers[name].groups or 1
            needed = dict(
                A=(groups * rank, layer.in_features),
                B=(layer.out_features // groups, groups * rank),
            )
            if shapes != needed:
                raise InputError(
                    f"the adapter does not fit this model: for {name} it has the shapes {shapes} "
                    f"and needs {needed}"
                )
            by_group = np.moveaxis(factors["B"].reshape(-1, rank, groups), 2, 0)
            factors["B"] = by_group.reshape(-1, rank)
        self._check_base(model, [name for name, x in layers.items() if not x.groups])

    def _own_name(self, name: str) -> str:
        """peft wraps the experts once for each of their weights, and the first is innermost."""
        name = text_name(name)
        if name.endswith(".experts.base_layer"):
            return name.removesuffix("base_layer") + "gate_up_proj"
        targets = self._settings.get("target_parameters") or ()
        has_down = any(f"{name}.down_proj".endswith(text_name(target)) for target in targets)
        return (
            f"{name}.{'down_proj' if has_down else 'gate_up_proj'}"
            if name.endswith(".experts")
            else name
        )

    def _check_base(self, model: CausalLM, layers: list[str]) -> None:
        settings, targets = self._settings, self._settings.get("target_modules")
        is_partial = (
            settings.get("exclude_modules") or settings.get("layers_to_transform") is not None
        )
        if isinstance(targets, list) and not is_partial:
            ends = tuple(f".{text_name(target)}" for target in targets)
            if lacking := [x for x in layers if f".{x}".endswith(ends) and x not in self._factors]:
                raise InputError(f"the adapter does not fit this model: it lacks {lacking[0]}")
        base = settings.get("base_model_name_or_path") or model.source
        if PurePath(base).name.lower() != PurePath(model.source).name.lower():
            log.warning("The adapter was trained on %s, and is used on %s.", base, model.source)

    def _layer_setting(self, setting: str, pattern: str, layer: str) -> Any:
        patterns = (self._settings.get(f"{pattern}_pattern") or {}).items()
        names = self._full_name(layer), f"language_model.{layer}", layer  # in transformers 5 and 4
        found = (
            x for key, x in patterns if any(re.fullmatch(rf"(.*\.)?({key})", y) for y in names)
        )
        return next(found, self._settings.get(setting, 8))  # 8 is peft's default for both.

    def check_base_weights(self, paths: Sequence[Path]) -> None:
        """Warns if it was trained on other weights. It may still suit a relative of its model."""
        if self._base_digest not in (None, fingerprint(paths)):
            log.warning(
                "The adapter was trained on other weights than those in %s.", paths[0].parent
            )

    def settings(self) -> dict[str, Any]:
        """As `finetune` names them. Where the layers' ranks differ, it has the highest."""
        name = max(self._factors, key=lambda name: self._factors[name]["B"].shape[1])
        return dict(
            rank=self._factors[name]["B"].shape[1],
            alpha=self._layer_setting("lora_alpha", "alpha", name),
            targets=",".join(sorted(self._factors)),
            dropout=self._settings.get("lora_dropout") or 0.0,
            quantize=self.quantize,
            seed=self._run.get("--seed", 0),  # Another would hold out rows that it has learnt.
        )

    def change_tokenizer(self, model: CausalLM, tokenizer: Any) -> None:
        """Gives the tokenizer the chat template and end token that the adapter was trained with."""
        template, end = (self._tokenizer.get(name) for name in ("chat_template", "eos_token"))
        if isinstance(template, list):
            template = {x["name"]: x["template"] for x in template}.get("default")
        if template:
            model.chat_template = tokenizer.chat_template = template
        end = end.get("content") if isinstance(end, dict) else end
        if end and end != tokenizer.eos_token and end in tokenizer.get_vocab():
            tokenizer.eos_token = end

    def _check_output_weight(self, model: CausalLM) -> None:
        with opened_tensors(self.weights) as file:
            if _OUTPUT_WEIGHT not in file.offset_keys():
                return
            ours = model.output_weight.numpy()
            if not np.array_equal(ours, file.get_tensor(_OUTPUT_WEIGHT).astype(ours.dtype)):
                raise InputError(f"{self.weights} has another output layer than this model")

    def layers_for(self, model: CausalLM) -> dict[str, LoRA]:
        self._check_output_weight(model)
        layers, adapted = linear_layers(model), {}
        for name, factors in self._factors.items():
            rank, alpha = factors["B"].shape[1], self._layer_setting("lora_alpha", "alpha", name)
            alpha *= sqrt(rank) if self._settings.get("use_rslora") else 1
            adapted[name] = LoRA(layers[name], rank, alpha, self._settings.get("lora_dropout") or 0)
            state = {f"lora_{letter}.weight": values for letter, values in factors.items()}
            adapted[name].load_state_dict(state, strict=False)
        return adapted


def _is_of_another_tower(model: CausalLM, name: str) -> bool:
    return model.has_other_towers and not text_name(name).startswith(("model.layers.", "lm_head"))


def _full_name(model: CausalLM, name: str) -> str:
    """A layer's name in the model that transformers makes of the whole checkpoint."""
    return re.sub(r"^model\.", "model.language_model.", name) if model.has_other_towers else name


def _targets(model: CausalLM, layers: dict[str, LoRA]) -> dict[str, list[str]]:
    """peft's settings that name these layers, by their last parts if those pick no others."""
    # In transformers these are bare weights, and no layers.
    bare = {name: name for name, x in layers.items() if x.base_layer.groups}
    routers = (name for name, x in layers.items() if isinstance(x.base_layer, Router))
    bare |= {name: f"{name}.weight" for name in routers if name.endswith(".gate")}
    names = [name for name in layers if name not in bare]
    short = sorted({name.rpartition(".")[2] for name in names})
    same = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in short]
    is_plain = len(same) == len(names) and not model.has_other_towers
    targets = dict(target_modules=short if is_plain else [_full_name(model, x) for x in names])
    return targets | (
        dict(target_parameters=[_full_name(model, x) for x in bare.values()]) if bare else {}
    )


def _tensors(model: CausalLM, layers: dict[str, LoRA]) -> Iterator[tuple[str, Any]]:
    for name, layer in layers.items():
        up, groups = layer.lora_B.weight.numpy(), layer.base_layer.groups
        if groups:  # `Adapter._own_name` undoes this.
            by_group = up.reshape(groups, -1, layer.rank)
            up = np.moveaxis(by_group, 0, 2).reshape(-1, layer.rank * groups)
            experts = name.rpartition(".")[0]
            is_inner = name.endswith("gate_up_proj") and f"{experts}.down_proj" in layers
            name = f"{experts}.base_layer" if is_inner else experts
        for letter, values in (("A", layer.lora_A.weight.numpy()), ("B", up)):
            yield f"base_model.model.{_full_name(model, name)}.lora_{letter}.weight", values


def refuse_to_mix(folder: Location, other: str = ADAPTER_CONFIG) -> None:
    """Keeps models and adapters apart. transformers would apply one even to a merged model."""
    if (Path(folder).expanduser() / other).exists():
        raise InputError(
            f"{os.fspath(folder)} has {other}; a model and an adapter need a folder each"
        )


def save_adapter(model: CausalLM, folder: Location) -> None:
    """Write the model's LoRA adapter, for `load` or for peft. It replaces one that is there."""
    if not (layers := adapted_layers(model)):
        raise InputError("the model has no adapter; to save all its weights, use save_merged")
    (((rank, alpha), _),) = Counter((x.rank, x.alpha) for x in layers.values()).most_common(1)
    targets, named = _targets(model, layers), {_full_name(model, x): y for x, y in layers.items()}
    # peft refuses dropout beside bare weights.
    dropout = 0.0 if "target_parameters" in targets else next(iter(layers.values())).lora_dropout.p
    settings = dict(
        peft_type="LORA",
        task_type="CAUSAL_LM",
        base_model_name_or_path=model.source,
        **targets,
        r=rank,
        lora_alpha=alpha,
        rank_pattern={name: x.rank for name, x in named.items() if x.rank != rank},
        alpha_pattern={name: x.alpha for name, x in named.items() if x.alpha != alpha},
        lora_dropout=dropout,
        fan_in_fan_out=model.fan_in_fan_out,
        bias="none",
        inference_mode=True,
    )
    metadata = {}
    for _, layer in model.named_modules():
        if isinstance(layer, nn.LinearNF4):
            metadata["quantization"] = _PACKED if layer.packed_scales else "nf4"
    refuse_to_mix(folder, CONFIG)
    folder = Path(folder).expanduser()
    with drafting(folder) as draft:
        write_tensors(draft / _WEIGHTS, dict(_tensors(model, layers)), **metadata)
        write_json(draft / ADAPTER_CONFIG, settings)
        if model.chat_template:
            (draft / TEMPLATE).write_text(model.chat_template, "utf-8", newline="\n")
    if not model.chat_template:
        (folder / TEMPLATE).unlink(missing_ok=True)  # That of an earlier adapter.
