"""From rows to examples of limited length, and from those to each step's batch."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ._chat import Example, Messages, Tokenizing
from ._errors import InputError
from ._model import IGNORED
from ._rows import Row, read_rows

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 200
_BATCHES_SORTED_TOGETHER = 50


class Dataset:
    """A file's examples, with what a person should know about them."""

    def __init__(self, path: Path, tokenizer: Any, max_length: int) -> None:
        self.path, self._max_length, self._tokenizing = path, max_length, Tokenizing(tokenizer)
        self.rows: list[list[Example]] = []  # One conversation may give several.
        self.uses_chat_template = False
        self._lines: dict[str, list[int]] = defaultdict(list)  # by what is to be said of them
        self._columns: dict[str, None] = {}
        self._unused: dict[str, None] = {}
        # All of the file is checked before the slow part.
        for row in list(read_rows(path)):
            try:
                self._add(row)
            except InputError as error:
                raise InputError(f"{path}, line {row.line}: {error}") from None
        if not self.rows:
            raise InputError("\n".join([f"{path} has nothing to learn from.", *self.notes()]))

    def _add(self, row: Row) -> None:
        self._columns |= dict.fromkeys(row.columns)
        self._unused |= dict.fromkeys(row.unused)
        tokenizing, length, first = self._tokenizing, self._max_length, row.messages[:1]
        if any(tokenizing.special.search(message["content"]) for message in row.messages):
            fate = "counts as that token" if row.kind in ("text", "passage") else "stays text"
            self._lines[f"Spelling a special token, which {fate}"].append(row.line)
        if row.kind == "passage":
            tokens = tokenizing.encode(first[0]["content"], starts=True)
            # A piece's last token is the next one's first, so that each is a target once.
            pieces = (tokens[at : at + length] for at in range(0, len(tokens) - 1, length - 1))
            self.rows += [[Example.of(piece, [True] * len(piece))] for piece in pieces]
            return
        whole, is_cut = self._examples(row)
        if is_cut or any(len(x.tokens) > length for x in whole):
            self._lines[f"Truncated to {length:,} tokens"].append(row.line)
        cut = [Example(x.tokens[:length].copy(), x.is_target[:length].copy()) for x in whole]
        if kept := [x for x in cut if x.is_target[1:].any()]:
            self.rows.append(kept)
        else:
            self._lines["Left out, having no target"].append(row.line)

    def _examples(self, row: Row) -> tuple[list[Example], bool]:
        """Also whether turns were dropped."""
        tokenizing, texts = self._tokenizing, [message["content"] for message in row.messages]
        if row.kind == "text":
            return [tokenizing.text(text) for text in texts if text.strip()], False
        if row.kind == "completion" and not tokenizing.tokenizer.chat_template:
            return [tokenizing.completion(*texts)] if texts[1].strip() else [], False
        self.uses_chat_template = True
        messages = self._turns_that_may_fit(row.messages)
        return [*tokenizing.conversation(messages)], len(messages) < len(row.messages)

    def _turns_that_may_fit(self, messages: Messages) -> Messages:
        """The template is applied anew for each turn, so those past the limit have to go first."""
        tokens = 0
        for index, message in enumerate(messages[:-1] if len(messages) > 3 else ()):
            tokens += 1 + len(self._tokenizing.encode(message["content"]))
            if tokens >= self._max_length:
                return messages[: index + 1]
        return messages

    def summary(self) -> str:
        examples = joined(self.rows)
        tokens = sum(len(x.tokens) for x in examples)
        columns = f" from {', '.join(self._columns)}" if self._columns else ""
        return (
            f"{self.path}: {len(examples):,} examples{columns}, with {tokens:,} tokens, of which "
            f"{target_count(examples):,} are targets."
        )

    def notes(self) -> list[str]:
        notes = [f"Columns that are not used: {', '.join(self._unused)}."] * bool(self._unused)
        for what, lines in sorted(self._lines.items()):
            first = ", ".join(map(str, lines[:5])) + ", ..." * (len(lines) > 5)
            plural = "s" * (len(lines) > 1)
            notes.append(f"{what}: {len(lines):,} row{plural} (line{plural} {first}).")
        return notes

    def split(self, seed: int) -> tuple[list[Example], list[Example]]:
        """Those to train on, and those to hold out."""
        count = len(self.rows)
        held = min(max(1, int(_HELD_OUT_SHARE * count)), _MOST_HELD_OUT, count - 1)
        rows = [self.rows[i] for i in np.random.default_rng(seed).permutation(count)]
        return joined(rows[held:]), joined(rows[:held])


def joined(rows: Sequence[list[Example]]) -> list[Example]:
    return [example for row in rows for example in row]


def target_count(examples: Sequence[Example]) -> int:
    return sum(int(x.is_target[1:].sum()) for x in examples)


def digest(examples: Sequence[Example]) -> str:
    total = hashlib.sha256()
    for example in examples:
        total.update(np.append(example.tokens * 2 + example.is_target, -1).astype("<i4").tobytes())
    return total.hexdigest()[:16]


def batches(
    examples: Sequence[Example], size: int, seed: int, first: int
) -> Iterator[list[Example]]:
    """From step `first` on, without end. The examples of a batch have similar lengths."""
    epoch, skipped = divmod(first, -(-len(examples) // size))
    lengths, pool = np.array([len(x.tokens) for x in examples]), size * _BATCHES_SORTED_TOGETHER
    while True:
        rng = np.random.default_rng([seed, epoch])
        order = rng.permutation(len(examples))
        order = order[np.lexsort((lengths[order], np.arange(len(order)) // pool))]
        for start in rng.permutation(np.arange(0, len(order), size))[skipped:]:
            yield [examples[i] for i in order[start : start + size]]
        epoch, skipped = epoch + 1, 0


def bucket(length: int, longest: int) -> int:
    """The length that it is padded to. There are four to each doubling, so recordings are few."""
    step = max(8, 1 << max(0, (length - 1).bit_length() - 3))
    return min(-(-length // step) * step, longest)


def micro_batch_rows(batch_size: int, length: int, most_tokens: int) -> int:
    """As few micro-batches as may be, and then as little padding."""
    count = -(-batch_size // max(1, most_tokens // length))
    return -(-batch_size // count)


def micro_batches(
    examples: Sequence[Example], batch_size: int, most_tokens: int, longest: int
) -> Iterator[tuple[Any, Any]]:
    """Tokens and labels, with one shape for each bucket.

    The padding follows the tokens, where causal attention needs no mask for it.
    """
    waiting = sorted(examples, key=lambda x: len(x.tokens))
    while waiting:
        length = bucket(len(waiting[-1].tokens), longest)
        tokens = np.zeros((micro_batch_rows(batch_size, length, most_tokens), length), np.int32)
        labels = np.full_like(tokens, IGNORED)
        for row in range(min(len(tokens), len(waiting))):
            own, is_target = waiting.pop()
            tokens[row, : len(own)], labels[row, : len(own)] = (
                own,
                np.where(is_target, own, IGNORED),
            )
        yield tokens, labels
