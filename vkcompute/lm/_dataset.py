"""From rows to examples of limited length."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ._chat import Example, Messages, Tokenizing
from ._errors import InputError
from ._rows import Row, read_rows

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 200


class Dataset:
    """A file's examples, with what a person should know about them."""

    def __init__(self, path: Path, tokenizer: Any, max_length: int) -> None:
        self.path, self._max_length = path, max_length
        self._tokenizing = Tokenizing(tokenizer, for_training=True)
        self.rows: list[list[Example]] = []  # One conversation may give several.
        self._lines: dict[str, list[int]] = defaultdict(list)  # by what is to be said of them
        self._columns: dict[str, None] = {}
        self._unused: dict[str, None] = {}
        rows = list(read_rows(path))  # All of the file is checked before the slow part.
        kinds = {row.kind for row in rows}
        self.uses_chat_template = "messages" in kinds or (
            "completion" in kinds and bool(tokenizer.chat_template)
        )
        for row in rows:
            try:
                self._add(row, is_last=row is rows[-1])
            except InputError as error:
                raise InputError(f"{path}, line {row.line}: {error}") from None
        if not self.rows:
            raise InputError("\n".join([f"{path} has nothing to learn from.", *self.notes()]))

    def _add(self, row: Row, is_last: bool) -> None:
        self._columns |= dict.fromkeys(row.columns)
        self._unused |= dict.fromkeys(row.unused)
        tokenizing, length = self._tokenizing, self._max_length
        if any(tokenizing.special.search(message["content"]) for message in row.messages):
            fate = "counts as that token" if row.kind in ("text", "passage") else "stays text"
            self._lines[f"Spelling a special token, which {fate}"].append(row.line)
        if row.kind == "passage":
            self._add_passage(row.messages[0]["content"], is_last)
            return
        if any(x.get("role") == "user" and not x["content"].strip() for x in row.messages):
            self._lines["With an empty prompt"].append(row.line)
        whole, is_cut = self._examples(row)
        if is_cut or any(len(x.tokens) > length for x in whole):
            self._lines[f"Truncated to --max-length {length}"].append(row.line)
        if len(whole) > 1:
            self._lines["Split by turn, as the template rewrites earlier ones"].append(row.line)
        cut = [Example(x.tokens[:length].copy(), x.is_target[:length].copy()) for x in whole]
        if kept := [x for x in cut if x.is_target[1:].any()]:
            self.rows.append(kept)
        else:
            self._lines["Left out, having no target"].append(row.line)

    def _add_passage(self, text: str, is_last: bool) -> None:
        tokenizing = self._tokenizing
        start, tokens = tokenizing.encode("", starts=True)[:1], tokenizing.encode(text)
        tokens += tokenizing.end * is_last
        # A piece begins with the model's start token or else with the last of the piece before,
        # so that each token is a target once.
        step = self._max_length - 1
        for at in range(0 if start else 1, len(tokens), step):
            piece = (start or [tokens[at - 1]]) + tokens[at : at + step]
            self.rows.append([Example.of(piece, [True] * len(piece))])

    def _examples(self, row: Row) -> tuple[list[Example], bool]:
        """Also whether turns were dropped."""
        tokenizing, texts = self._tokenizing, [message["content"] for message in row.messages]
        if row.kind == "text":
            return [tokenizing.text(text) for text in texts if text.strip()], False
        if row.kind == "completion" and not self.uses_chat_template:
            return [tokenizing.completion(*texts)] if texts[1].strip() else [], False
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
