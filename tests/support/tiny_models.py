"""Tiny language models with random weights, saved by transformers."""

import json

import numpy as np
import peft
import tokenizers
import torch
import transformers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 260
_LLAMA = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2)
_LLAMA |= dict(num_hidden_layers=2, max_position_embeddings=512)
_LLAMA3 = dict(rope_type="llama3", rope_theta=100.0, factor=8.0, low_freq_factor=1.0)
_LLAMA3 |= dict(high_freq_factor=4.0, original_max_position_embeddings=40)
_GPT2 = dict(n_embd=32, n_head=4, n_layer=2, n_positions=512)
_SLIDING = dict(use_sliding_window=True, sliding_window=6, max_window_layers=1)
FAMILIES = {
    "llama": ("llama", _LLAMA | dict(tie_word_embeddings=True)),
    "llama3": ("llama", _LLAMA | dict(rope_parameters=_LLAMA3, attention_bias=True, mlp_bias=True)),
    "mistral": ("mistral", _LLAMA | dict(sliding_window=5)),
    "qwen2": ("qwen2", _LLAMA | _SLIDING | dict(rope_scaling=dict(type="linear", factor=2.0))),
    "qwen3": ("qwen3", _LLAMA | dict(head_dim=16)),
    "gpt2": ("gpt2", _GPT2 | dict(scale_attn_by_inverse_layer_idx=True)),
}
_YARN = dict(rope_type="yarn", rope_theta=100.0, factor=4.0, original_max_position_embeddings=128)
_LONGROPE = dict(rope_type="longrope", rope_theta=100.0, partial_rotary_factor=0.75)
_LONGROPE |= dict(short_factor=[1.0, 1.5, 2.0], long_factor=[2.0, 5.0, 9.0])
_PHI = dict(rope_parameters=_LONGROPE, original_max_position_embeddings=16, pad_token_id=0)
_ALTERNATING = dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"])
_GEMMA = _LLAMA | _ALTERNATING | dict(head_dim=16, query_pre_attn_scalar=24)
_GEMMA4 = _LLAMA | _ALTERNATING | dict(head_dim=8, global_head_dim=16, final_logit_softcapping=3.0)
_SHARING = dict(num_hidden_layers=4, layer_types=2 * _ALTERNATING["layer_types"])
_SHARING |= dict(num_kv_shared_layers=2, use_double_wide_mlp=True, hidden_size_per_layer_input=8)
_KEYS_AS_VALUES = dict(attention_k_eq_v=True, num_global_key_value_heads=1)
_EXPERTS = dict(num_experts=6, moe_intermediate_size=32)
_GEMMA4_EXPERTS = dict(enable_moe_block=True, top_k_experts=2, hidden_size_per_layer_input=0)
_LINEAR = dict(layer_types=["linear_attention", "full_attention"], head_dim=32)
_LINEAR |= dict(linear_key_head_dim=16, linear_value_head_dim=16)
_LINEAR |= dict(linear_num_key_heads=2, linear_num_value_heads=4)
_MULTIPLIERS = dict(embedding_multiplier=3.0, logits_scaling=2.0, residual_multiplier=0.5)
_DENSE = dict(layer_types=["attention"] * 2, num_local_experts=0, num_experts_per_tok=0)
_DENSE |= dict(shared_intermediate_size=64, position_embedding_type="rope", mamba_n_heads=4)
_MINISTRAL3 = _YARN | dict(original_max_position_embeddings=8, factor=64.0, mscale=1.0)
_MINISTRAL3 |= dict(mscale_all_dim=1.0, llama_4_scaling_beta=0.3)
FAMILIES |= {
    "gemma2": ("gemma2", _GEMMA | dict(attn_logit_softcapping=2.0, final_logit_softcapping=3.0)),
    "gemma3": ("gemma3_text", _GEMMA | dict(rope_scaling=dict(rope_type="linear", factor=8.0))),
    "gemma4": ("gemma4_text", _GEMMA4 | _SHARING),
    "gemma4 moe": ("gemma4_text", _GEMMA4 | _KEYS_AS_VALUES | _EXPERTS | _GEMMA4_EXPERTS),
    "gemma4 unified": ("gemma4_unified_text", _GEMMA4 | _KEYS_AS_VALUES),
    "granite": ("granite", _LLAMA | _MULTIPLIERS | dict(attention_multiplier=0.2)),
    "granite4": ("granitemoehybrid", _LLAMA | _MULTIPLIERS | _DENSE),
    "ministral": ("ministral", _LLAMA | _ALTERNATING | dict(head_dim=8)),
    "ministral3": ("ministral3", _LLAMA | dict(head_dim=16, rope_parameters=_MINISTRAL3)),
    "olmo2": ("olmo2", _LLAMA | dict(tie_word_embeddings=True)),
    "olmo3": ("olmo3", _LLAMA | _ALTERNATING | dict(rope_scaling=_YARN | dict(rope_theta=5e5))),
    "phi3": ("phi3", _LLAMA | _PHI),
    "qwen3.5": ("qwen3_5_text", _LLAMA | _LINEAR),
    "qwen3 moe": (
        "qwen3_moe",
        _LLAMA | _EXPERTS | dict(num_experts_per_tok=2, norm_topk_prob=True),
    ),
    "smollm3": ("smollm3", _LLAMA | dict(num_hidden_layers=4, pad_token_id=None)),
}
_VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
# By the family of its text model: the type of a model that also takes images, and its tower.
WITH_VISION = {
    "gemma3": ("gemma3", _VISION | dict(image_size=32, patch_size=2)),
    "gemma4": (
        "gemma4",
        _VISION | dict(num_key_value_heads=2, head_dim=8, position_embedding_size=8),
    ),
    "ministral3": ("mistral3", _VISION | dict(model_type="pixtral", image_size=28, patch_size=14)),
    "qwen3.5": ("qwen3_5", dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2)),
}


def new_tokenizer(template=CHATML):
    """One token for each byte, after three special ones."""
    specials, byte_level = (
        ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        tokenizers.pre_tokenizers.ByteLevel,
    )
    vocabulary = {token: i for i, token in enumerate(specials + sorted(byte_level.alphabet()))}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.pre_tokenizer = byte_level(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|im_end|>", chat_template=template
    )


def sentencepiece_tokenizer(template=None):
    """As Llama 2's, it starts a text with <s> and a space."""
    letters = ["<unk>", "<s>", "</s>", "▁", "\n", *map(chr, range(33, 127))]
    letters += [f"▁{i}" for i in range(VOCABULARY - len(letters))]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(letters)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def save(
    folder, family="llama", dtype="float32", template=CHATML, shard="1GB", vision=False, **changes
):
    """All its weights are random, the norms and biases too."""
    model_type, settings = FAMILIES[family]
    settings = settings | dict(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=2) | changes
    if model_type == "gemma4_text":
        settings["vocab_size_per_layer_input"] = settings["vocab_size"]
    if vision:
        text, (model_type, tower) = settings | dict(model_type=model_type), WITH_VISION[family]
        settings = dict(text_config=text, vision_config=tower)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    model = _auto(config).from_config(config)
    scalars = [x for name, x in model.named_buffers() if name.endswith("layer_scalar")]
    for parameter in (*model.parameters(), *scalars):
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    new_tokenizer(template).save_pretrained(folder)
    return folder


def shared(tmp_path_factory, family, dtype="float32"):
    """A folder that no test changes."""
    folder = tmp_path_factory.getbasetemp() / f"{family}-{dtype}"
    return folder if folder.exists() else save(folder, family, dtype)


def _auto(config):
    has_vision = hasattr(config, "vision_config")
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if has_vision else 'CausalLM'}")


def theirs(folder):
    """Its other kinds of attention leave out Gemma 2's soft cap."""
    auto = _auto(transformers.AutoConfig.from_pretrained(folder))
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def with_peft(folder, **settings):
    torch.manual_seed(1)
    settings = dict(target_modules="all-linear", r=4, init_lora_weights=False) | settings
    model = theirs(folder)
    is_transposed = model.config.model_type == "gpt2"
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=is_transposed, **settings)
    return peft.get_peft_model(model, config).eval()


def tokens(batch=2, length=12, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=(batch, length))


def logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor(ids)).logits


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_rows(path, count=24):
    rows = [
        dict(prompt=f"Say {i}" + "!" * (i % 11), completion="ok " * (1 + i % 3))
        for i in range(count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def as_transformers_4_wrote_it(folder):
    """Nearly all published models are in that form."""
    config = json.loads((folder / "config.json").read_text())
    config["torch_dtype"] = config.pop("dtype")
    if "rope_theta" in config.get("rope_parameters", ()):
        rope = config.pop("rope_parameters")
        config["rope_theta"] = rope.pop("rope_theta")
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    (folder / "config.json").write_text(json.dumps(config))
    changes = dict(tokenizer_class="PreTrainedTokenizerFast")
    if (template := folder / "chat_template.jinja").exists():
        changes["chat_template"] = template.read_text()
        template.unlink()
    edit_json(folder / "tokenizer_config.json", **changes)
    return folder
