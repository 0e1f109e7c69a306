"""Tiny language models with random weights, saved by transformers."""

import json

import numpy as np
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


def save(folder, family="llama", dtype="float32", template=CHATML, shard="1GB", **changes):
    """All its weights are random, the norms and biases too."""
    model_type, settings = FAMILIES[family]
    settings = settings | dict(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=2) | changes
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    new_tokenizer(template).save_pretrained(folder)
    return folder


def shared(tmp_path_factory, family, dtype="float32"):
    """A folder that no test changes."""
    folder = tmp_path_factory.getbasetemp() / f"{family}-{dtype}"
    return folder if folder.exists() else save(folder, family, dtype)


def theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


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
    if rope := config.pop("rope_parameters", None):
        config["rope_theta"] = rope.pop("rope_theta")
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    (folder / "config.json").write_text(json.dumps(config))
    changes = dict(tokenizer_class="PreTrainedTokenizerFast")
    if (template := folder / "chat_template.jinja").exists():
        changes["chat_template"] = template.read_text()
        template.unlink()
    edit_json(folder / "tokenizer_config.json", **changes)
    return folder
