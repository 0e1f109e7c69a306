"""Small tokenizers with real merges, each with the habits of a published one."""

import json
import pydoc_data.topics
import re
from functools import cache

import tokenizers
import transformers
from tiny_models import CHATML
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

SIZE = 640
TEXT = pydoc_data.topics.topics["specialnames"] + "\n\n    x = 1234567\n        y = 'It's'\n" * 200
ADDED = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PATTERNS = dict(
    qwen=_WORDS.replace("DIGITS", r"\p{N}"),
    llama3=_WORDS.replace("DIGITS", r"\p{N}{1,3}"),
    olmo=_WORDS.replace("DIGITS", r"\p{N}{1,3}"),
    tekken=r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    qwen35=PRETOKENIZE_REGEX,
)
_PATTERNS["phi4"] = re.sub(
    r"(\\p\{M\}\][+*])\|", r"\1(?i:'s|'t|'re|'ve|'m|'ll|'d)?|", _PATTERNS["tekken"]
).replace(r"|\p{N}|", r"|\p{N}{1,3}|")
KINDS = ["gpt2", "smollm", *_PATTERNS, "sentencepiece", "legacy sentencepiece"]
KINDS += ["gemma sentencepiece", "phi3 sentencepiece"]


def _byte_level(kind):
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in _PATTERNS)]
    if kind in _PATTERNS:
        how = ("removed", True) if kind == "olmo" else ("isolated", False)
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(_PATTERNS[kind]), *how))
    elif kind == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=kind in ("llama3", "tekken")))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    inner.normalizer = normalizers.NFC() if kind == "qwen" else None
    options = dict(special_tokens=ADDED, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=SIZE - 8, show_progress=False, **options)
    inner.train_from_iterator([TEXT], trainer)
    return inner


def _sentencepiece(kind):
    """As in Llama 2's, any two pieces that spell a third are a merge."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=SIZE - 270, show_progress=False)
    learner.train_from_iterator(TEXT.splitlines(), trainer)
    pieces = [*json.loads(learner.to_str())["model"]["vocab"]]
    names = [*ADDED, "<unk>", *(f"<0x{i:02X}>" for i in range(256)), *pieces]
    pairs = ((x[:i], x[i:]) for x in pieces for i in range(1, len(x)))
    merges = [pair for pair in pairs if {*pair} <= {*pieces}]
    vocabulary = {name: i for i, name in enumerate(names)}
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    )
    if kind == "sentencepiece":
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif kind == "gemma sentencepiece":
        inner.normalizer = normalizers.Replace(" ", "▁")
        inner.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        inner.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    inner.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    if is_phi := kind == "phi3 sentencepiece":
        inner.add_special_tokens(["<|endoftext|>"])
    stripping = [tokenizers.AddedToken(x, rstrip=is_phi, normalized=False) for x in ADDED[1:]]
    inner.add_special_tokens([ADDED[0], *stripping, "<unk>"])
    return inner


@cache
def _saved(kind):
    inner = _sentencepiece(kind) if "sentencepiece" in kind else _byte_level(kind)
    if kind not in ("gpt2", "smollm", "qwen", "olmo", "qwen35", "phi4"):
        inner.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return inner.to_str()


def new(kind, template=CHATML):
    inner = tokenizers.Tokenizer.from_str(_saved(kind))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )
