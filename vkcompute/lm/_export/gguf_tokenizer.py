"""A tokenizer in GGUF's terms, if llama.cpp has one that splits text in the same way."""

import json
import re
from pathlib import PurePath
from typing import Any, NoReturn

from gguf import GGUFWriter, TokenType

from .._data.tokenizing import Tokenizing
from .._errors import InputError
from .._models.causal_lm import CausalLM
from .._reporting import log

# A file can only name one of the ways to cut text into words that are built into llama.cpp. These
# are the steps that each name stands for, and whether a word in the vocabulary skips the merges.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+%s|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*%s|"
    rf"%s| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
)
_WORDS_WITH_MARKS = (
    _CONTRACTIONS
    + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|"
    + _BLANKS
)
_PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    (("GPT-2's words",), False): "gpt-2",
    (("single digits", "GPT-2's words"), False): "smollm",
    ((_WORDS % r"\p{N}",), False): "qwen2",
    ((_WORDS % r"\p{N}{1,3}",), False): "smaug-bpe",
    ((_WORDS % r"\p{N}{1,3}",), True): "llama-bpe",
    ((_CASED_WORDS % ("", "", r"\p{N}"),), True): "tekken",
    ((_CASED_WORDS % (*[f"{_CONTRACTIONS}?"] * 2, r"\p{N}{1,3}"),), False): "gpt-4o",
    ((_WORDS_WITH_MARKS,), False): "qwen35",
}
_SPACE = "▁"
_PHI3, _PHI3_KEEPING_BLANKS = re.compile("phi-?3", re.IGNORECASE), ("<unk>", "<s>", "<|endoftext|>")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_SPACE_TO_MARK = dict(type="Replace", pattern=dict(String=" "), content=_SPACE)
# Gemma's. After the normalizer above, it finds nothing to split.
_AT_SPACES = dict(
    type="Split", pattern=dict(String=" "), behavior="MergedWithPrevious", invert=False
)
_MARK_FIRST = dict(type="Prepend", prepend=_SPACE)
_DOUBLE_FIRST_MARK = dict(type="Replace", pattern=dict(Regex=rf"\A{_SPACE}"), content=2 * _SPACE)


def _refuse(what: str) -> NoReturn:
    raise InputError(
        f"llama.cpp would split text differently from this tokenizer, which has {what}. "
        "`vkcompute merge` writes the model for other programs"
    )


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if part is None:
        return []
    return (
        [x for step in part[key] for x in _steps(step, key)]
        if part["type"] == "Sequence"
        else [part]
    )


def _described(step: dict[str, Any]) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["GPT-2's words"] if step["use_regex"] else []
        case {"type": "Digits", "individual_digits": True}:
            return ["single digits"]
        case {
            "type": "Split",
            "behavior": behavior,
            "invert": invert,
            "pattern": {"Regex": regex},
        } if (behavior, invert) in (("Isolated", False), ("Removed", True)):
            return [regex]
    _refuse(f"the pre-tokenizer {json.dumps(step, ensure_ascii=False)}")


class GGUFTokenizer:
    """Making one checks that it can be exported."""

    def __init__(self, model: CausalLM, tokenizer: Any) -> None:
        self._tokenizer, self._tokenizing = tokenizer, Tokenizing(tokenizer)
        self._ends = self._tokenizing.ends(bool(tokenizer.chat_template), model.end_tokens())
        self._size = model.config.vocab_size
        whole = json.loads(tokenizer.backend_tokenizer.to_str())
        self._bpe, self._added = whole["model"], whole["added_tokens"]
        if self._bpe["type"] != "BPE":
            _refuse(f"a {self._bpe['type']} model")
        for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if self._bpe.get(option):
                _refuse(f"the option {option}")
        self._name = PurePath(model.source).name
        self._check_stripping()
        self._lists_merges = model.config.model_type.startswith("gemma4")
        if len(start := self._tokenizing.start) > 1:
            _refuse(f"{len(start)} tokens before each text")
        normalizers = _steps(whole["normalizer"], "normalizers")
        steps = _steps(whole["pre_tokenizer"], "pretokenizers")
        if any(step["type"] == "ByteLevel" for step in steps):
            self._pre_tokenizer = self._byte_level(normalizers, steps)
        else:
            self._pre_tokenizer, self._prepends = None, self._sentencepiece(normalizers, steps)

    def _check_stripping(self) -> None:
        """Phi's special tokens swallow the blanks beside them. A GGUF file cannot say so."""
        strips_right = {x["content"]: x["rstrip"] for x in self._added}
        if (
            all(strips_right.get(x) is False for x in _PHI3_KEEPING_BLANKS)
            and all(is_on == (x not in _PHI3_KEEPING_BLANKS) for x, is_on in strips_right.items())
            and "</s>" in strips_right
        ):
            self._name += "" if _PHI3.search(self._name) else " (Phi-3)"  # llama.cpp goes by that.
            return
        self._name = _PHI3.sub("Phi 3", self._name)
        turns = [dict(role=role, content="?") for role in ("user", "assistant", "user")]
        chat = (
            self._tokenizing.template.render(turns, None) if self._tokenizer.chat_template else None
        )
        for token in self._added:
            text = re.escape(token["content"])
            patterns = dict(lstrip=rf"\s{text}", rstrip=rf"{text}\s", single_word="")
            for option, pattern in patterns.items():
                if token[option] and (chat is None or re.search(pattern, chat)):
                    _refuse(f"the option {option} on its token {token['content']}")

    def _byte_level(self, normalizers: list[Any], steps: list[Any]) -> str | None:
        # Nearly all text is typed in NFC, and that normalizer leaves it as it is.
        for step in (x for x in normalizers if x["type"] != "NFC"):
            _refuse(f"the normalizer {step['type']}")
        described = tuple(x for step in steps for x in _described(step))
        skips_merges = bool(self._bpe.get("ignore_merges"))
        if (name := _PRE_TOKENIZERS.get((described, skips_merges))) is None:
            _refuse(
                f"the pre-tokenizer {' then '.join(described) or 'ByteLevel without a pattern'}"
                + (", with ignore_merges" if skips_merges else "")
            )
        return name

    def _sentencepiece(self, normalizers: list[Any], steps: list[Any]) -> str:
        """Returns where it puts a space before text: "always", "first" or "never"."""
        added = {token["content"] for token in self._added}
        prepends = "always" if _MARK_FIRST in normalizers else "never"
        for step in normalizers + steps:
            match step:
                case {"type": "Metaspace", "replacement": "▁", "split": False}:
                    prepends = step["prepend_scheme"] if prepends == "never" else prepends
                case _ if step not in (_MARK_FIRST, _SPACE_TO_MARK, _DOUBLE_FIRST_MARK, _AT_SPACES):
                    _refuse(f"the step {json.dumps(step, ensure_ascii=False)[:200]}")
        if _SPACE_TO_MARK not in normalizers and all(x["type"] != "Metaspace" for x in steps):
            _refuse("neither a ByteLevel nor a Metaspace step")
        vocabulary = self._bpe["vocab"]
        if (
            not self._bpe["byte_fallback"]
            or sum(bool(_BYTE.fullmatch(x)) for x in vocabulary) < 256
        ):
            _refuse("no byte_fallback, with a token for each byte")
        if self._lists_merges and prepends == "never":
            return prepends
        self._lists_merges = False
        # llama.cpp has no list of merges here. It joins any two tokens that spell a third.
        merges = {*map(tuple, self._bpe["merges"])}
        for token in vocabulary.keys() - added:
            for pair in ((token[:i], token[i:]) for i in range(1, len(token))):
                if pair[0] in vocabulary and pair[1] in vocabulary and pair not in merges:
                    _refuse(f"the token {token!r} without a merge of {pair[0]!r} and {pair[1]!r}")
        return prepends

    def write_to(self, writer: GGUFWriter) -> None:
        tokens, types = self._vocabulary()
        writer.add_name(self._name)
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        templates = self._tokenizer.chat_template
        templates = dict(default=templates) if isinstance(templates, str) else templates or {}
        start = self._tokenizing.start
        chat = self._tokenizing.prompt([dict(role="user", content="?")]) if templates else []
        if self._pre_tokenizer:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._pre_tokenizer)
            # llama.cpp needs at least one. No byte is spelled with this character.
            writer.add_token_merges([" ".join(x) for x in self._bpe["merges"]] or ["∅ ∅"])
        elif self._lists_merges:
            writer.add_tokenizer_model("gemma4")
            writer.add_token_merges([" ".join(x) for x in self._bpe["merges"]])
            writer.add_add_space_prefix(False)
        else:
            writer.add_tokenizer_model("llama")
            ranks = {
                "".join(pair): rank for rank, pair in reversed([*enumerate(self._bpe["merges"])])
            }
            writer.add_token_scores(
                [-float(ranks.get(token, len(self._bpe["merges"]))) for token in tokens]
            )
            # llama.cpp puts a space either after every special token and at the start, or nowhere.
            is_for_chat = self._prepends == "first" and bool(templates)
            writer.add_add_space_prefix(self._prepends != "never" and not is_for_chat)
            if is_for_chat:
                log.warning(
                    "llama.cpp gives chats the right tokens. Start a raw prompt with a space."
                )
                if tokens[chat[0]].startswith(_SPACE):
                    templates = {name: "{{ ' ' }}" + x for name, x in templates.items()}
        if (bos := start[0] if start else self._tokenizer.bos_token_id) is not None:
            writer.add_bos_token_id(bos)
        # llama.cpp would also add it to a chat whose template has none.
        writer.add_add_bos_token(bool(start) and (not templates or chat[:1] == start))
        writer.add_add_eos_token(False)
        adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
        for add, end in zip(adders, self._ends, strict=False):
            add(end)
        for end in self._ends[len(adders) :]:
            log.warning(
                "A GGUF file lists three end tokens, so llama.cpp may not stop at %s.", tokens[end]
            )
        if self._tokenizer.unk_token_id is not None and not self._pre_tokenizer:
            writer.add_unk_token_id(self._tokenizer.unk_token_id)
        if templates:
            writer.add_chat_template([dict(name=name, template=x) for name, x in templates.items()])

    def _vocabulary(self) -> tuple[list[str], list[TokenType]]:
        """With one token for each row of the embedding, which may have spare ones."""
        known = {i: (token, TokenType.NORMAL) for token, i in self._bpe["vocab"].items()}
        if not self._pre_tokenizer:
            known |= {i: (x, TokenType.BYTE) for i, (x, _) in known.items() if _BYTE.fullmatch(x)}
        for token in self._added:
            is_control = token["special"] or token["id"] in self._ends
            known[token["id"]] = (
                token["content"],
                TokenType.CONTROL if is_control else TokenType.USER_DEFINED,
            )
        entries = [known.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(self._size)]
        return [token for token, _ in entries], [kind for _, kind in entries]
