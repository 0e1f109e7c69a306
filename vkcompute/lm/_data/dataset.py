"""From a source to examples of limited length, with what a person should know about them."""

import codecs
import gc
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from .._errors import InputError
from .._reporting import log, progress
from .columns import Columns
from .messages import is_bare
from .records import BadRow, Passage, Record
from .rows import Row, read_row
from .sources import Data, Source, locate
from .template import END_THINK
from .tokenizing import Example, Pieces, Tokenizing, checked

_MAX_LENGTH, _PASSAGE_LENGTH = 2048, 512
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 200
_LONG_TOKEN = 16  # characters
_MOST_NAMED = 5  # rows, in a note or an error
_CHUNK_CHARACTERS = 2**20  # that are tokenized at once
# Remarks on a row.
_EXCLUDED = "Left out, being marked as not to be learnt"
_MASKED = "With an answer marked as not to be learnt"
RAW_PROMPT = "Spelling a special token in a prompt, where it counts as that token"


class Reading(NamedTuple):
    """How data is to be read. The fields are the command's flags."""

    max_length: int | None = None
    columns: str | Mapping[str, str] | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False

    def for_source(self, source: Source, longest: int | None = None) -> "Reading":
        """With a length. `longest` is the most that the model takes."""
        usual = _PASSAGE_LENGTH if source.is_plain_text else _MAX_LENGTH
        length = min(usual, longest or usual) if self.max_length is None else self.max_length
        if not isinstance(length, int) or length < 2:
            raise InputError(f"--max-length must be a whole number of at least 2, not {length!r}")
        if longest and length > longest:
            raise InputError(f"--max-length is {length:,}, and the model takes up to {longest:,}")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise InputError(
                f"--encoding {self.encoding} is not known; one that is, is cp1252"
            ) from None
        return self._replace(max_length=length)


class _Pending(NamedTuple):
    """A row that waits for its texts to be tokenized."""

    place: Record  # without its value
    row: Row | Passage
    remarks: set[str]
    texts: list[str]
    threads: list[list[Pieces]] | None = None
    rejected: "_Pending | None" = None


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector would walk all the rows again and again, and take a sixth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Dataset:
    @_without_garbage_collection()
    def __init__(
        self, source: Source, tokenizer: Any, reading: Reading, columns: Columns | None = None
    ) -> None:
        assert reading.max_length
        self._source, self._max_length = source, reading.max_length
        self._tokenizing = Tokenizing(tokenizer, for_training=True)
        self.rows: list[list[Example]] = []  # One conversation may give several.
        self._places: dict[str, list[Record]] = defaultdict(list)  # by what is to be said of them
        self._columns: dict[str, None] = {}
        self._unused: dict[str, None] = {}
        self._bad: list[Record] = []
        rows = [*self._read(reading.encoding, columns or Columns(reading.columns))]
        self.has_pairs = any(isinstance(row, Row) and row.rejected for _, row in rows)
        kinds = {
            x.kind for _, row in rows if isinstance(row, Row) for x in (row, row.rejected) if x
        }
        self.uses_chat_template = "chat" in kinds or (
            "completion" in kinds and bool(tokenizer.chat_template)
        )
        self._tokenize(rows)
        if self._bad and not (reading.skip_bad_rows and self.rows):
            raise InputError(self._bad_rows(advises=bool(self.rows)))
        if not self.rows:
            raise InputError(
                "\n".join([f"{source.name} has nothing to learn from.", *self.notes()])
            )

    def _read(
        self, encoding: str | None, columns: Columns
    ) -> Iterator[tuple[Record, Row | Passage]]:
        records = self._source.records(encoding, columns)
        for record in progress(
            iterable=records, desc="Reading", unit=" rows", delay=1, leave=False
        ):
            value, place = record.value, record._replace(value=None)
            try:
                if isinstance(value, BadRow):
                    raise value
                yield place, value if isinstance(value, Passage) else read_row(value, columns)
            except BadRow as problem:
                self._bad.append(place._replace(value=str(problem)))

    def _tokenize(self, rows: list[tuple[Record, Row | Passage]]) -> None:
        """The tokenizer works on one chunk while the template is applied to the next."""
        options = dict(total=len(rows), desc="Tokenizing", unit=" rows", delay=1, leave=False)
        with ThreadPoolExecutor(1) as thread, progress(**options) as bar:
            earlier: list[_Pending] = []
            earlier_tokens: Callable[[], dict[str, list[int]]] = dict
            for chunk in self._chunks(rows):
                tokens = self._tokenizing.start_encoding(
                    (x for row in chunk for x in row.texts), thread
                )
                self._add_all(earlier, earlier_tokens())
                bar.update(len(earlier))
                earlier, earlier_tokens = chunk, tokens
            self._add_all(earlier, earlier_tokens())

    def _chunks(self, rows: Iterable[tuple[Record, Row | Passage]]) -> Iterator[list[_Pending]]:
        chunk, size = list[_Pending](), 0
        for place, row in rows:
            try:
                chunk.append(
                    self._pending_pair(place, row) if self.has_pairs else self._pending(place, row)
                )
            except BadRow as problem:
                self._bad.append(place._replace(value=str(problem)))
                continue
            size += sum(map(len, chunk[-1].texts))
            if size > _CHUNK_CHARACTERS:
                yield chunk
                chunk, size = [], 0
        yield chunk

    def _pending_pair(self, place: Record, row: Row | Passage) -> _Pending:
        if isinstance(row, Row) and row.kind == "excluded":
            return self._pending(place, row)
        if not isinstance(row, Row) or row.rejected is None:
            raise BadRow("it has no chosen and rejected answers, as other rows have")
        chosen, rejected = self._pending(place, row), self._pending(place, row.rejected)
        rejected.remarks.update(chosen.remarks)
        texts = chosen.texts + rejected.texts
        return chosen._replace(remarks=rejected.remarks, texts=texts, rejected=rejected)

    def _pending(self, place: Record, row: Row | Passage) -> _Pending:
        tokenizing, remarks = self._tokenizing, set[str]()
        if isinstance(row, Passage) or row.kind == "text":
            text = checked(row.text if isinstance(row, Passage) else row.messages[0]["content"])
            if tokenizing.special.search(text):
                remarks.add("Spelling a special token, which counts as that token")
            return _Pending(place, row, remarks, [text])
        if row.kind == "excluded":
            return _Pending(place, row, {_EXCLUDED}, [])
        if any(x["role"] == "user" and not x["content"].strip() for x in row.messages):
            remarks.add("With an empty prompt")
        if any(row.messages[i]["role"] == "assistant" for i in row.masked):
            remarks.add(_MASKED)
        if not self.uses_chat_template and tokenizing.special.search(row.messages[0]["content"]):
            remarks.add(RAW_PROMPT)
        is_spelling = tokenizing.special.search(checked(_all_text(row)))
        if is_spelling and RAW_PROMPT not in remarks:
            remarks.add("Spelling a special token, which stays text")
        if not self.uses_chat_template:
            return _Pending(place, row, remarks, [row.messages[0]["content"]])
        if is_spelling:
            row = row._replace(
                messages=tokenizing.disguised(row.messages), tools=tokenizing.disguised(row.tools)
            )
        threads = tokenizing.threads(self._turns_that_may_fit(row, remarks), remarks)
        texts = [text for thread in threads for pieces in thread for text in pieces.texts()]
        return _Pending(place, row, remarks, texts, threads)

    def _turns_that_may_fit(self, row: Row, remarks: set[str]) -> Row:
        """The row without the turns that surely lie beyond the length, which need no rendering."""
        tokens = 0
        for index, message in enumerate(row.messages[:-1] if len(row.messages) > 3 else ()):
            # A template may drop the reasoning of earlier answers.
            text = message["content"].rpartition(END_THINK)[2]
            tokens += 1 + max(len(text.split()), len(text) // _LONG_TOKEN)
            if tokens >= self._max_length:
                remarks.add(self._truncated)
                return row._replace(messages=row.messages[: index + 1])
        return row

    @property
    def _truncated(self) -> str:
        return f"Truncated to --max-length {self._max_length}"

    def _add_all(self, chunk: list[_Pending], encoded: Mapping[str, list[int]]) -> None:
        for pending in chunk:
            if isinstance(pending.row, Passage):
                self._add_passage(encoded[pending.row.text], pending.row.is_last)
            elif pending.row.kind != "excluded":
                self._columns |= dict.fromkeys(pending.row.columns)
                self._unused |= dict.fromkeys(pending.row.unused)
                self._add(pending, encoded)
            for remark in pending.remarks:
                self._places[remark].append(pending.place)

    def _examples(self, pending: _Pending, encoded: Mapping[str, list[int]]) -> list[Example]:
        _, row, remarks, texts, threads, _ = pending
        assert isinstance(row, Row)
        tokenizing = self._tokenizing
        if threads is not None:
            if len(threads) > 1:
                remarks.add("Split by turn, as the template rewrites earlier ones")
            return [x for thread in threads for x in tokenizing.examples(thread, encoded, remarks)]
        if not (last := row.messages[-1]["content"]).strip():
            return []
        if row.kind == "text":
            return [tokenizing.text(encoded[last])]
        return [tokenizing.completion(encoded[texts[0]], last)]

    def _add(self, pending: _Pending, encoded: Mapping[str, list[int]]) -> None:
        sides = [pending, pending.rejected] if pending.rejected else [pending]
        remarks = pending.remarks
        own, *rejected = kept = [self._cut(self._examples(x, encoded), remarks) for x in sides]
        if not all(kept):
            remarks.add("Left out, having no target")
        elif not rejected:
            self.rows.append(own)
        elif len(own) + len(rejected[0]) > 2:
            remarks.add("Left out, as the template splits an answer of several turns")
        elif np.array_equal(own[0].tokens, rejected[0][0].tokens):
            remarks.add("Left out, as its two answers are the same")
        else:
            self.rows.append([own[0]._replace(rejected=rejected[0][0])])

    def _cut(self, examples: list[Example], remarks: set[str]) -> list[Example]:
        """The examples, cut to the longest length. Those that have no target then are left out."""
        length = self._max_length
        if any(len(x.tokens) > length for x in examples):
            remarks.add(self._truncated)
            examples = [
                Example(x.tokens[:length].copy(), x.is_target[:length].copy()) for x in examples
            ]
        return [x for x in examples if x.is_target[1:].any()]

    def _add_passage(self, tokens: list[int], is_last: bool) -> None:
        start = self._tokenizing.start[:1]
        tokens = tokens + self._tokenizing.end if is_last else tokens
        # A piece begins with the model's start token or else with the last of the piece before,
        # so that each token is a target once.
        step = self._max_length - 1
        for at in range(0 if start else 1, len(tokens), step):
            self.rows.append([Example.of((start or [tokens[at - 1]]) + tokens[at : at + step])])

    def _bad_rows(self, advises: bool) -> str:
        first, count = sorted(self._bad)[:_MOST_NAMED], len(self._bad)
        lines = [f"{x.source}, {x.unit} {x.number}: {x.value}" for x in first]
        if count > 1:
            lines.insert(0, f"{count:,} rows are bad{', such as' if count > len(first) else ''}:")
        if advises:
            lines.append(f"To go on without {'them' if count > 1 else 'it'}, add --skip-bad-rows.")
        return "\n  ".join(lines)

    def summary(self) -> str:
        examples, kind = joined(self.rows), "pairs" if self.has_pairs else "examples"
        sequences = sequences_of(examples)
        tokens = sum(len(x.tokens) for x in sequences)
        columns = f" from {', '.join(self._columns)}" if self._columns else ""
        return (
            f"{self._source.name}: {len(examples):,} {kind}{columns}, with {tokens:,} tokens, of "
            f"which {target_count(sequences):,} are targets."
        )

    def notes(self) -> list[str]:
        notes = []
        if self._source.unread:
            notes.append(f"Not read: {_first(self._source.unread)}.")
        if self._unused:
            notes.append(f"Columns that are not used: {_first([*self._unused], 20)}.")
        for what, places in sorted(self._places.items()):
            plural = "s" if len(places) > 1 else ""
            where = f"{places[0].unit}{plural} {_first([x.number for x in places])}"
            if len(self._source.parts) > 1:
                where = _first([f"{x.source}, {x.unit} {x.number}" for x in places], 3, "; ")
            notes.append(f"{what}: {len(places):,} row{plural} ({where}).")
        if self._bad:
            notes.append(f"Skipped: {self._bad_rows(advises=False)}")
        return notes

    def report(self) -> None:
        log.info("%s", self.summary())
        for note in self.notes():
            log.warning("  %s", note)

    def has_remark(self, remark: str) -> bool:
        return remark in self._places

    def split(self, seed: int) -> tuple[list[Example], list[Example]]:
        """Those to train on, and those to hold out.

        Rows are chosen by a hash of their start. So copies of a row, and longer versions of a chat,
        stay on one side, and nearly all rows keep their side when others are added.
        """
        keys = [_hash(_start_of(row[0]), seed) for row in self.rows]
        if len({*keys}) == 1:
            keys = [_hash(row[-1].tokens, seed) for row in self.rows]
        sizes, held, room = Counter(keys), set(), held_out_count(len(self.rows))
        for key in sorted(sizes):
            if sizes[key] <= room:
                held.add(key)
                room -= sizes[key]
        if not held and len(sizes) > 1:
            held = {min(sorted(sizes), key=sizes.__getitem__)}
        training = (row for row, key in zip(self.rows, keys, strict=True) if key not in held)
        held_out = (row for row, key in zip(self.rows, keys, strict=True) if key in held)
        return joined(training), joined(held_out)


def held_out_count(rows: int) -> int:
    return min(max(1, int(_HELD_OUT_SHARE * rows)), _MOST_HELD_OUT, rows - 1)


def _start_of(example: Example) -> Any:
    """Its tokens to the end of its first answer. A pair's end with its prompt, which may recur."""
    start = example.is_target.argmax()
    if example.rejected is not None:
        return example.tokens[:start]
    length = example.is_target[start:].argmin() or len(example.tokens)
    return example.tokens[: start + length]


def _hash(tokens: Any, seed: int) -> bytes:
    return hashlib.blake2b(tokens.astype("<i4"), digest_size=8, salt=str(seed).encode()).digest()


def _all_text(row: Row) -> str:
    if row.tools or not all(map(is_bare, row.messages)):
        return json.dumps([row.messages, row.tools], ensure_ascii=False)
    return "\n".join([message["content"] for message in row.messages])


def _first(items: Sequence[object], count: int = _MOST_NAMED, between: str = ", ") -> str:
    return between.join([*map(str, items[:count]), *(["..."] if len(items) > count else [])])


def joined(rows: Iterable[list[Example]]) -> list[Example]:
    return [*chain.from_iterable(rows)]


def sequences_of(examples: Sequence[Example]) -> list[Example]:
    return [x for example in examples for x in example.sequences]


def target_count(examples: Sequence[Example]) -> int:
    return int(sum(np.count_nonzero(x.is_target[1:]) for x in examples))


def check_vocabulary(examples: Sequence[Example], size: int) -> None:
    if (highest := max(x.tokens.max() for x in sequences_of(examples))) >= size:
        raise InputError(f"the tokenizer gives token {highest}, which the model does not have")


def digest(examples: Sequence[Example]) -> str:
    total = hashlib.sha256()
    for tokens, is_target, _ in sequences_of(examples):
        total.update((tokens * 2 + is_target).astype("<i4").tobytes() + b"\xff" * 4)
    return total.hexdigest()[:16]


def marked(example: Example, tokenizer: Any) -> str:
    """Its text, with the targets between « and »."""
    parts = []
    for is_target, run in groupby(zip(*example[:2], strict=True), key=lambda pair: pair[1]):
        text = tokenizer.decode([int(token) for token, _ in run])
        parts.append(f"«{text}»" if is_target else text)
    return "".join(parts)


def read_examples(data: Data, tokenizer: Any, **options: Any) -> list[Example]:
    """What `finetune` would learn from. Each example has `tokens` and `labels`.

    A label is −100 where there is no loss. A pair has its chosen answer, and the other as its
    `rejected`. The options are `max_length`, `columns`, `encoding` and `skip_bad_rows`.
    """
    source, _ = locate(data)
    dataset = Dataset(source, tokenizer, Reading(**options).for_source(source))
    dataset.report()
    return joined(dataset.rows)
