"""From texts and conversations to tokens, and which of those the model is to learn."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._models.causal_lm import IGNORED
from .messages import as_trained, read_tools
from .records import BadRow
from .rows import Row
from .template import END_THINK, THINK, ChatTemplate, Turn, any_of

# While a template is applied, a special token that a message spells starts with a private-use
# character instead: its own first character, plus this.
_DISGUISE = 0x100000
_DISGUISED = re.compile("[\U00100000-\U0010ffff]")
# Remarks on a row.
KEPT_APART = "With an answer whose start would merge with its prompt, kept apart from that"


class Example(NamedTuple):
    tokens: Any
    is_target: Any  # for each token, whether the loss counts it
    rejected: "Example | None" = None  # of a pair, whose chosen answer this is

    @classmethod
    def of(cls, tokens: Sequence[int], targets: Iterable[slice] = (slice(None),)) -> "Example":
        is_target = np.zeros(len(tokens), bool)
        for span in targets:
            is_target[span] = True
        return cls(np.array(tokens, np.int32), is_target)

    @property
    def sequences(self) -> list["Example"]:
        return [self] if self.rejected is None else [self, self.rejected]

    @property
    def length(self) -> int:
        return max(len(self.tokens), 0 if self.rejected is None else len(self.rejected.tokens))

    @property
    def labels(self) -> Any:
        """The tokens, with −100 where there is no loss. Nothing predicts the first."""
        labels = np.where(self.is_target, self.tokens, IGNORED)
        labels[:1] = IGNORED
        return labels


class Pieces(NamedTuple):
    """A turn in parts that can be encoded alone: a tokenizer starts afresh at a special token."""

    prompt: str  # After an earlier turn, it starts with the token that ended that.
    opening: str  # the prompt from its last special token on
    answer: str

    def texts(self) -> tuple[str, str, str]:
        return self.prompt, self.opening, self.opening + self.answer


class Tokenizing:
    """A special token that a message spells stays text, so that it cannot end a turn.

    In a plain text or prompt it is that token, since that may be a conversation written out.
    """

    def __init__(self, tokenizer: Any, for_training: bool = False) -> None:
        self.tokenizer, self.template = tokenizer, ChatTemplate(tokenizer, for_training)
        self.end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    @cached_property
    def special(self) -> re.Pattern[str]:
        added = [str(x) for x in self.tokenizer.added_tokens_decoder.values() if x.special]
        specials = {*added, *self.tokenizer.all_special_tokens, *self.template.end_tokens}
        return any_of([*specials - {THINK, END_THINK}])

    @cached_property
    def start(self) -> list[int]:
        """What the tokenizer puts before a text. What it puts after one is never wanted."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        mask = encoded["special_tokens_mask"]
        return [*encoded["input_ids"][: mask.index(0) if 0 in mask else 1]]

    def ends(self, is_chat: bool, listed: Sequence[int] = ()) -> list[int]:
        """The tokens at which generation stops, with the one that training teaches first.

        `listed` are the model's own, which in some base models lack the end of a turn.
        """
        of_turns = self.template.end_tokens if is_chat else []
        return [
            *dict.fromkeys(
                [*map(self.tokenizer.convert_tokens_to_ids, of_turns), *self.end, *listed]
            )
        ]

    def encode(self, text: str, literally: bool = False) -> list[int]:
        options = dict(add_special_tokens=False, split_special_tokens=literally, verbose=False)
        if literally or not _DISGUISED.search(text):
            return [*self.tokenizer(text, **options)["input_ids"]]
        plain, tokens = _undisguised(text), list[int]()
        encoded = self.tokenizer(plain, return_offsets_mapping=True, **options)
        for token, (start, stop) in zip(
            encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            is_spelled = text[start:stop] != plain[start:stop] and self.special.search(
                plain[start:stop]
            )
            tokens += self._as_text(plain[start:stop]) if is_spelled else [token]
        return tokens

    @cached_property
    def _backend(self) -> Any:
        """A copy for another thread, since transformers sets options in its own at each call."""
        self.encode("")
        return deepcopy(self.tokenizer.backend_tokenizer)

    def start_encoding(
        self, texts: Iterable[str], thread: Executor
    ) -> Callable[[], dict[str, list[int]]]:
        """On all cores, and each different text once. Calling the result waits for their tokens."""
        unique = dict.fromkeys(texts)
        plain = [text for text in unique if text.isascii() or not _DISGUISED.search(text)]
        encodings = thread.submit(self._backend.encode_batch_fast, plain, add_special_tokens=False)

        def tokens() -> dict[str, list[int]]:
            found = {text: x.ids for text, x in zip(plain, encodings.result(), strict=True)}
            return found | {text: self.encode(text) for text in unique.keys() - found.keys()}

        return tokens

    def _continuing(self, text: str, literally: bool = False) -> list[int]:
        """Its tokens in the middle of other text. Alone, SentencePiece would put a space first."""
        anchor, both = self.encode("\n"), self.encode(f"\n{text}", literally)
        return (
            both[len(anchor) :] if both[: len(anchor)] == anchor else self.encode(text, literally)
        )

    def _as_text(self, token: str) -> list[int]:
        tokens = self._continuing(token, literally=True)
        # An end token that the tokenizer does not call special is found even so.
        is_whole = len(tokens) == 1 < len(token)
        return self._continuing(token[0]) + self._continuing(token[1:]) if is_whole else tokens

    def started(self, tokens: list[int]) -> list[int]:
        """With what the model expects before a text, unless the text has spelled that."""
        return tokens if tokens[: len(self.start)] == self.start else self.start + tokens

    def prompt(self, prompt: Any, tools: list[Any] | None = None) -> list[int]:
        if isinstance(prompt, str):
            return self.started(self.encode(checked(prompt)))
        messages, tools = self.disguised(as_trained(prompt)), self.disguised(read_tools(tools))
        return self.encode(self.template.render(messages, tools))

    def text(self, tokens: list[int]) -> Example:
        return Example.of(self.started(tokens if tokens[-1:] == self.end else tokens + self.end))

    def completion(self, prompt: list[int], completion: str) -> Example:
        prompt = self.started(prompt)
        tokens = prompt + self._continuing(completion, literally=True) + self.end
        return Example.of(tokens, [slice(len(prompt), None)])

    def disguised(self, value: Any) -> Any:
        """Messages or tools, with each special token that they spell in its disguise."""
        if isinstance(value, str):
            return self.special.sub(
                lambda x: chr(_DISGUISE + ord(x[0][0])) + x[0][1:], checked(value)
            )
        if isinstance(value, Mapping):
            return {self.disguised(key): self.disguised(x) for key, x in value.items()}
        return [*map(self.disguised, value)] if isinstance(value, list | tuple) else value

    def threads(self, row: Row, remarks: set[str]) -> list[list[Pieces]]:
        """Of a row that has been disguised."""
        return [[*self._pieces(thread)] for thread in self.template.threads(row, remarks)]

    def _pieces(self, thread: Sequence[Turn]) -> Iterator[Pieces]:
        end = ""
        for added, answer in thread:
            prompt = end + added
            yield Pieces(prompt, prompt[self._last_special(prompt) :], answer)
            end = answer[self._last_special(answer) :]

    def _last_special(self, text: str) -> int:
        starts = [match.start() for match in self.special.finditer(text)]
        return starts[-1] if starts else 0

    def examples(
        self, thread: Sequence[Pieces], encoded: Mapping[str, list[int]], remarks: set[str]
    ) -> Iterator[Example]:
        """Each answer follows the very tokens that generation would give its prompt."""
        tokens, targets = list[int](), list[slice]()
        for pieces in thread:
            prompt, opening, both = (encoded[text] for text in pieces.texts())
            tokens[-1:] = prompt  # It starts with the token that ended the answer before.
            if both[: len(opening)] == opening:
                targets.append(slice(len(tokens), len(tokens) + len(both) - len(opening)))
                tokens += both[len(opening) :]
                continue
            # Later prompts will have the merged tokens, so this answer ends an example.
            remarks.add(KEPT_APART)
            apart = tokens + self._continuing(pieces.answer)
            yield Example.of(apart, [*targets, slice(len(tokens), None)])
            tokens[len(tokens) - len(opening) :], targets = both, []
        if targets:
            yield Example.of(tokens, targets)


def checked(text: str) -> str:
    if not text.isascii() and _DISGUISED.search(text):
        raise BadRow("it has a character of Unicode's last private-use plane")
    return text


def _undisguised(text: str) -> str:
    return _DISGUISED.sub(lambda match: chr(ord(match[0]) - _DISGUISE), text)
