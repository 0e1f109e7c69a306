"""From texts and conversations to tokens, and which of those the model is to learn."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from ._errors import InputError

Messages = Sequence[Mapping[str, str]]

# For models that have none of their own.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
# Llama 3.2's template writes the date. In training it gets its own default for that, so that a run
# can resume on another day.
_FIXED_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro +%}"
# While a template is applied, a special token that a message spells starts with a private-use
# character instead: its own first character, plus this.
_DISGUISE = 0x100000
_DISGUISED = re.compile("[\U00100000-\U0010ffff]")


class Example(NamedTuple):
    tokens: Any
    is_target: Any  # for each token, whether the loss counts it

    @classmethod
    def of(cls, tokens: Sequence[int], is_target: Sequence[bool]) -> "Example":
        return cls(np.array(tokens, np.int32), np.array(is_target, bool))


class Tokenizing:
    """A special token that a message spells stays text, so that it cannot end a turn.

    In a plain text it is that token, since such a text may be a conversation that is written out.
    """

    def __init__(self, tokenizer: Any, for_training: bool = False) -> None:
        self.tokenizer = tokenizer
        added = [str(x) for x in tokenizer.added_tokens_decoder.values() if x.special]
        specials = sorted({*added, *tokenizer.all_special_tokens}, key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        template = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE
        self._template = _FIXED_DATE * for_training + template
        self.end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def encode(self, text: str, starts: bool = False, literally: bool = False) -> list[int]:
        """With `starts`, it has what the model expects before a text."""
        options = dict(add_special_tokens=starts, split_special_tokens=literally, verbose=False)
        tokens: list[int] = self.tokenizer(text, **options)["input_ids"]
        return tokens

    def _continuing(self, text: str) -> list[int]:
        """Its tokens in the middle of other text. Alone, SentencePiece would put a space first."""
        anchor, both = self.encode("\n"), self.encode(f"\n{text}", literally=True)
        is_apart = both[: len(anchor)] == anchor
        return both[len(anchor) :] if is_apart else self.encode(text, literally=True)

    def end_of_turn(self) -> list[int]:
        """The token after an answer, if any. Some base models do not list it as an end."""
        found = self.special.findall(self._answer([dict(role="user", content="?")], "!") or "")
        return [self.tokenizer.convert_tokens_to_ids(token) for token in found[-1:]]

    def prompt(self, prompt: str | Messages) -> list[int]:
        if isinstance(prompt, str):
            return self.encode(prompt, starts=True)
        if not _is_conversation(prompt):
            raise InputError(
                'the prompt must be text, or a list like [{"role": "user", "content": "Hello"}]'
            )
        text = self._render(self._disguised(prompt), True)
        return [*map(int, self._example(text, []).tokens)]

    def text(self, text: str) -> Example:
        tokens = self.encode(text, starts=True)
        if tokens[1:2] == tokens[:1] == [self.tokenizer.bos_token_id]:  # It spells the start.
            tokens = tokens[1:]
        tokens += self.end * (tokens[-1:] != self.end)
        return Example.of(tokens, [True] * len(tokens))

    def completion(self, prompt: str, completion: str) -> Example:
        """The prompt has the tokens that it will have when text is generated from it."""
        before = self.encode(prompt, starts=True, literally=True)
        answer = self._continuing(completion) + self.end
        return Example.of(before + answer, [False] * len(before) + [True] * len(answer))

    def conversation(self, messages: Messages) -> Iterator[Example]:
        """The targets are the assistant's turns, each after exactly what would prompt it.

        That is one example, unless the template rewrites earlier turns, as Qwen3's does.
        """
        messages, text, targets = self._disguised(messages), "", list[range]()
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or not index or not message["content"].strip():
                continue
            # Mistral's template drops the system message once there is an answer.
            earlier, content = messages[:index], message["content"]
            answer = self._answer(earlier, content) or self._answer(earlier[-1:], content)
            if answer is None:
                raise InputError(
                    "the model's chat template does not put an answer after its prompt"
                )
            before = self._render(earlier, True)
            if not before.startswith(text):
                yield self._example(text, targets)
                targets = []
            text = before + answer
            targets.append(range(len(before), len(text)))
        if targets:
            yield self._example(text, targets)

    def _answer(self, earlier: Messages, content: str) -> str | None:
        """What the template adds to its prompt. None if it does not just add."""
        before = self._render(earlier, True)
        after = self._render([*earlier, dict(role="assistant", content=content)])
        return after[len(before) :].rstrip() if after.startswith(before) else None

    def _disguised(self, messages: Messages) -> Messages:
        def disguise(match: re.Match[str]) -> str:
            return chr(_DISGUISE + ord(match[0][0])) + match[0][1:]

        if any(_DISGUISED.search(message["content"]) for message in messages):
            raise InputError("a message has a character of Unicode's last private-use plane")
        return [{**x, "content": self.special.sub(disguise, x["content"])} for x in messages]

    def _render(self, messages: Messages, prompts: bool = False) -> str:
        options = dict(chat_template=self._template, add_generation_prompt=prompts, tokenize=False)
        try:
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except TemplateError as error:
            raise InputError(f"the model's chat template refuses it: {error}") from error

    def _example(self, text: str, targets: Sequence[range]) -> Example:
        plain = _DISGUISED.sub(lambda match: chr(ord(match[0]) - _DISGUISE), text)
        in_target = np.zeros(len(text) + 1, bool)
        for span in targets:
            in_target[span.start : span.stop] = True
        options = dict(add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        encoded, tokens, is_target = self.tokenizer(plain, **options), list[int](), list[bool]()
        for token, (start, stop) in zip(
            encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            is_spelled = text[start:stop] != plain[start:stop] and self.special.search(
                plain[start:stop]
            )
            own = self._continuing(plain[start:stop]) if is_spelled else [token]
            tokens += own
            is_target += [in_target[max(start, stop - 1)]] * len(own)
        return Example.of(tokens, is_target)


def _is_conversation(value: object) -> bool:
    return (
        isinstance(value, Sequence)
        and len(value) > 0
        and all(
            isinstance(message, Mapping) and isinstance(message.get(key), str)
            for message in value
            for key in ("role", "content")
        )
    )
