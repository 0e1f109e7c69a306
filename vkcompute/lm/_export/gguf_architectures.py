"""Each family as llama.cpp has it: its settings, and the names and arrangement of its weights."""

from collections.abc import Callable
from functools import partial
from math import log as logarithm
from typing import Any, NoReturn

import gguf
import numpy as np

from .._errors import InputError
from .._models.llama import FULL, SLIDING
from .._reporting import log
from .weights import Weight, merged_weights


def _refuse(what: str) -> NoReturn:
    raise InputError(
        f"llama.cpp cannot run this model, which has {what}. `vkcompute merge` writes it for "
        "other programs"
    )


class Export:
    """A model on its way to GGUF. `writer` has its settings, and `weights` its tensors by name."""

    def __init__(self, model: Any) -> None:
        if model.config.model_type not in _ARCHITECTURES:
            _refuse(f"the model_type {model.config.model_type}")
        architecture, describe = _ARCHITECTURES[model.config.model_type]
        self.model, self.config, self.context = model, model.config, model.longest
        self.writer, self._weights = gguf.GGUFWriter(None, architecture), merged_weights(model)
        self.weights: dict[str, Weight] = {}
        self.designs: list[Any] = [getattr(block, "design", None) for block in model.blocks]
        describe(self)
        self.writer.add_vocab_size(self.config.vocab_size)
        self.writer.add_context_length(self.context)
        self.writer.add_block_count(len(model.blocks))
        self.writer.add_embedding_length(self.config.hidden_size)
        number = {name: x for x, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
        names = gguf.get_tensor_name_map(number, len(model.blocks))
        for own, weight in self._weights.items():
            layer, _, kind = own.rpartition(".")
            self.weights[f"{names[layer]}.{kind}"] = weight

    def change(self, end: str | tuple[str, ...], change: Callable[[Any], Any]) -> None:
        """Applies a function to each weight whose name has this end, when that is read."""
        for name, weight in self._weights.items():
            if name.endswith(end):
                self._weights[name] = _changed(weight, change)

    def move(
        self,
        end: str,
        *new_names: str,
        shape: Callable[[Any], tuple[int, ...]] = tuple,
        change: Callable[[Any], Any] = np.asarray,
    ) -> None:
        """Names the weights of the blocks that GGUF's own table lacks. Several split their rows."""
        for name in [x for x in self._weights if x.endswith(end)]:
            weight = self._weights.pop(name)
            whole = _changed(weight, change, shape(weight.shape))
            for index, new_name in enumerate(new_names):
                own = _part(whole, index, len(new_names)) if len(new_names) > 1 else whole
                self.weights[f"blk.{name.split('.')[2]}.{new_name}"] = own

    def add(self, name: str, values: Any) -> None:
        self.weights[name] = Weight(values.shape, np.float32, lambda: values)

    def has(self, end: str | tuple[str, ...]) -> bool:
        return any(name.endswith(end) for name in self._weights)

    def untie(self) -> None:
        self._weights.setdefault("lm_head.weight", self._weights["model.embed_tokens.weight"])


def _changed(weight: Weight, change: Callable[[Any], Any], shape: tuple[int, ...] = ()) -> Weight:
    shape = shape or weight.shape
    return Weight(shape, weight.dtype, lambda: change(weight.read().astype("f4")).reshape(shape))


def _part(whole: Weight, index: int, count: int) -> Weight:
    """One of `count` equal parts of a matrix's rows, or of those of each matrix in a stack."""
    *stack, rows, columns = whole.shape
    shape = *stack, rows // count, columns
    return _changed(whole, lambda values: np.split(values, count, -2)[index], shape)


def _one_or_each(values: list[int]) -> Any:
    return values[0] if len({*values}) == 1 else values


def _decoder(
    export: Export, *rope_types: str, activation: str = "silu", biases: bool = False
) -> None:
    """What all of Llama's relatives share."""
    writer, designs = export.writer, export.designs
    usual = next((x for x in designs if x.layer_type == FULL), designs[0])
    if usual.activation.startswith("gelu") != (activation == "gelu"):
        _refuse(f"the activation {usual.activation}")
    if not biases and export.has("_proj.bias"):
        _refuse("attention_bias")
    writer.add_feed_forward_length(_one_or_each([x.mlp_width for x in designs]))
    writer.add_head_count(usual.heads)
    writer.add_head_count_kv(_one_or_each([x.key_heads for x in designs]))
    writer.add_key_length(usual.head_size)
    writer.add_value_length(usual.head_size)
    writer.add_layer_norm_rms_eps(usual.epsilon)
    if usual.zero_centered_norms:
        export.change(("layernorm.weight", "_norm.weight", "model.norm.weight"), lambda x: x + 1)
    if (rotary := export.model.rotaries.get(usual.layer_type)) is None:
        _refuse("no rotary positions")
    if (kind := rotary.settings["rope_type"]) not in ("default", *rope_types):
        _refuse(f"the rope_type {kind}")
    _rotary(export, rotary)


def _rotary(export: Export, rotary: Any) -> None:
    writer, rope, kind = export.writer, rotary.settings, rotary.settings["rope_type"]
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(rotary.size)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        built_in = 1 + 0.1 * logarithm(max(1, rope["factor"])) if kind == "yarn" else 1
        writer.add_rope_scaling_attn_factors(rotary.magnitude / built_in)
    if kind == "yarn":
        for name, usual in dict(beta_fast=32, beta_slow=1, truncate=True).items():
            if rope.get(name) not in (None, usual):
                _refuse(f"YaRN with {name} {rope[name]}")
    elif kind == "longrope":
        for length in ("long", "short"):
            export.add(f"rope_factors_{length}.weight", np.array(rope[f"{length}_factor"]))
    elif kind in ("llama3", "proportional"):  # These divide the frequencies, some of which are 0.
        export.add("rope_freqs.weight", rotary.unscaled / rotary.frequencies.clip(1e-30, None))


def _without_windows(export: Export) -> None:
    if (window := min(x.window or export.context for x in export.designs)) < export.context:
        export.context = window
        log.warning(
            "llama.cpp has no sliding window for this model, so the file's context is the "
            "window, %s tokens.",
            f"{window:,}",
        )


def _period(are_special: list[bool], what: str) -> int:
    """For the blocks that llama.cpp can have only as every nth."""
    period = 1 + [*are_special, True].index(True)
    if are_special != [(1 + i) % period == 0 for i in range(len(are_special))]:
        _refuse(f"{what} at uneven intervals")
    return period


def _with_windows(export: Export, pattern: Any = None) -> None:
    if (window := max(x.window or 0 for x in export.designs)) == 0:
        return
    if (rope := export.model.rotaries[SLIDING].settings)["rope_type"] != "default":
        _refuse(f"the rope_type {rope['rope_type']} in blocks with a sliding window")
    are_full = [not x.window for x in export.designs]
    export.writer.add_sliding_window(window)
    export.writer.add_sliding_window_pattern(pattern or _period(are_full, "full attention"))
    export.writer.add_rope_freq_base_swa(rope["rope_theta"])


def _interleaved(values: Any, head_size: int) -> Any:
    """Rotary positions pair the two halves of a head here, and neighbours in llama.cpp's Llama."""
    return values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2)


def _llama(export: Export) -> None:
    has_factors = export.writer.arch != "smollm3"
    _decoder(export, "linear", "yarn", *(["llama3"] if has_factors else []), biases=True)
    _without_windows(export)
    if any(x.size != export.designs[0].head_size for x in export.model.rotaries.values()):
        _refuse("a partial_rotary_factor")
    ends = tuple(f"{x}_proj.{kind}" for x in "qk" for kind in ("weight", "bias"))
    export.change(ends, partial(_interleaved, head_size=export.designs[0].head_size))


def _ministral3(export: Export) -> None:
    _llama(export)
    export.writer.add_attn_temperature_scale(export.config.rope_parameters["llama_4_scaling_beta"])


def _smollm3(export: Export) -> None:
    _llama(export)
    if [x.has_rotary for x in export.designs] != [i % 4 != 3 for i in range(len(export.designs))]:
        _refuse("no_rope_layers other than every fourth")


def _granite(export: Export) -> None:
    _llama(export)
    export.writer.add_attention_scale(export.config.attention_multiplier)
    export.writer.add_embedding_scale(export.config.embedding_multiplier)
    export.writer.add_residual_scale(export.config.residual_multiplier)
    export.writer.add_logit_scale(export.config.logits_scaling)
    export.move("shared_mlp.input_linear.weight", "ffn_gate.weight", "ffn_up.weight")
    export.move("shared_mlp.output_linear.weight", "ffn_down.weight")


def _require_plain_heads(export: Export) -> None:
    if export.designs[0].heads * export.designs[0].head_size != export.config.hidden_size:
        _refuse("a head_dim of its own")


def _qwen2(export: Export) -> None:
    _decoder(export, "linear", "yarn", biases=True)
    _without_windows(export)
    _require_plain_heads(export)


def _qwen3(export: Export) -> None:
    _decoder(export, "linear", "yarn")
    _without_windows(export)


def _experts(export: Export, count: int, active: int) -> None:
    export.writer.add_expert_count(count)
    export.writer.add_expert_used_count(active)
    export.writer.add_expert_feed_forward_length(export.config.moe_intermediate_size)
    move = partial(export.move, shape=lambda shape: (count, shape[0] // count, shape[1]))
    move("experts.gate_up_proj.weight", "ffn_gate_exps.weight", "ffn_up_exps.weight")
    move("experts.down_proj.weight", "ffn_down_exps.weight")


def _qwen3_moe(export: Export) -> None:
    _qwen3(export)
    if export.has("mlp.up_proj.weight") or not export.config.norm_topk_prob:
        _refuse("blocks without experts" if export.config.norm_topk_prob else "no norm_topk_prob")
    _experts(export, export.config.num_experts, export.config.num_experts_per_tok)


def _qwen3_5(export: Export) -> None:
    _decoder(export, "yarn")
    writer, config = export.writer, export.config
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    if config.linear_key_head_dim != config.linear_value_head_dim:
        _refuse("linear attention whose keys and values differ in size")
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(key_heads)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(values := heads * config.linear_value_head_dim)
    are_full = [x.layer_type == FULL for x in export.designs]
    writer.add_full_attention_interval(_period(are_full, "full attention"))
    sections = config.rope_parameters.get("mrope_section", [11, 11, 10])
    writer.add_rope_dimension_sections([*sections, 0][:4])

    def tiled(x: Any) -> Any:
        """Its last rows. Value heads that share a key head are neighbours here, and apart there."""
        others, own = np.split(x, [max(0, len(x) - values)])
        own = own.reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).reshape(own.shape)
        return np.concatenate([others, own])

    layers = "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "conv1d"
    export.change((*(f"{x}.weight" for x in layers), ".A_log", ".dt_bias"), tiled)
    export.change("out_proj.weight", lambda x: tiled(x.T).T)
    export.move(".A_log", "ssm_a", change=lambda x: -np.exp(x))
    export.move(".dt_bias", "ssm_dt.bias")
    export.move("conv1d.weight", "ssm_conv1d.weight", shape=lambda shape: shape[::2])
    export.move("post_attention_layernorm.weight", "post_attention_norm.weight")


def _olmo(export: Export) -> None:
    _decoder(export, "linear", "yarn")
    _with_windows(export)
    _require_plain_heads(export)
    export.untie()
    if len({x.settings["rope_theta"] for x in export.model.rotaries.values()}) > 1:
        _refuse("another rope_theta in blocks with a sliding window")


def _phi3(export: Export) -> None:
    _decoder(export, "longrope")
    _without_windows(export)
    _require_plain_heads(export)


def _gemma(export: Export, blocks_of_27b: int, queries: str) -> None:
    """llama.cpp knows the scale of the scores by the model's size. Any other goes into a weight."""
    design, is_27b = export.designs[0], len(export.designs) == blocks_of_27b
    _with_windows(export)
    built_in = (design.width // design.heads if is_27b else design.head_size) ** -0.5
    export.change(queries, lambda x: x * (design.scale / built_in))


def _gemma2(export: Export) -> None:
    _decoder(export, activation="gelu")
    _gemma(export, 46, "q_proj.weight")
    if export.has("lm_head.weight"):
        _refuse("an output layer that is not its embedding")
    if not (export.designs[0].softcap and export.model.logit_softcap and export.designs[0].window):
        _refuse("no soft caps or no sliding window")
    export.writer.add_attn_logit_softcapping(export.designs[0].softcap)
    export.writer.add_final_logit_softcapping(export.model.logit_softcap)


def _gemma3(export: Export) -> None:
    _decoder(export, "linear", activation="gelu")
    _gemma(export, 62, "q_norm.weight")
    export.writer.add_final_logit_softcapping(export.model.logit_softcap or 0.0)


def _gemma4(export: Export) -> None:
    _decoder(export, "proportional", activation="gelu")
    writer, config = export.writer, export.config
    if not (sliding := [x for x in export.designs if x.window]):
        _refuse("no sliding window")
    _with_windows(export, [bool(x.window) for x in export.designs])
    writer.add_key_length_swa(sliding[0].head_size)
    writer.add_value_length_swa(sliding[0].head_size)
    writer.add_rope_dimension_count_swa(sliding[0].head_size)
    writer.add_final_logit_softcapping(export.model.logit_softcap or 0.0)
    writer.add_shared_kv_layers(config.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(getattr(config, "hidden_size_per_layer_input", 0))
    export.move(".layer_scalar", "layer_output_scale.weight")
    if export.has("router.scale"):
        _experts(export, config.num_experts, config.top_k_experts)
        export.move("router.scale", "ffn_gate_inp.scale")
        export.move("router.per_expert_scale", "ffn_down_exps.scale")


def _with_queries_times(values: Any, factor: float) -> Any:
    values[..., : values.shape[-1] // 3] *= factor
    return values


def _gpt2(export: Export) -> None:
    writer, config, blocks = export.writer, export.config, export.model.blocks
    if config.activation_function == "gelu":
        _refuse("the exact gelu, and not gelu_new")
    writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    for index, block in enumerate(blocks):
        # llama.cpp has only the usual scale, so any other goes into the queries.
        factor = block.attn.scoring.scale * block.attn.head_size**0.5
        ends = tuple(f".{index}.attn.c_attn.{x}" for x in ("weight", "bias"))
        export.change(ends, partial(_with_queries_times, factor=factor))
    names = {"attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output"}
    for own, name in (names | {"mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}).items():
        export.move(f"{own}.weight", f"{name}.weight", shape=lambda x: x[::-1], change=np.transpose)


# By transformers' model_type: llama.cpp's name, and what describes it.
_ARCHITECTURES: dict[str, tuple[str, Callable[[Export], None]]] = {
    "gemma2": ("gemma2", _gemma2),
    "gemma3_text": ("gemma3", _gemma3),
    "gemma4_text": ("gemma4", _gemma4),
    "gemma4_unified_text": ("gemma4", _gemma4),
    "gpt2": ("gpt2", _gpt2),
    "granite": ("granite", _granite),
    "granitemoehybrid": ("granite", _granite),
    "llama": ("llama", _llama),
    "ministral": ("llama", _llama),
    "ministral3": ("mistral3", _ministral3),
    "mistral": ("llama", _llama),
    "olmo2": ("olmo2", _olmo),
    "olmo3": ("olmo2", _olmo),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", _qwen2),
    "qwen3": ("qwen3", _qwen3),
    "qwen3_5_text": ("qwen35", _qwen3_5),
    "qwen3_moe": ("qwen3moe", _qwen3_moe),
    "smollm3": ("smollm3", _smollm3),
}
