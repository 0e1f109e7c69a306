"""Reads training data: JSON Lines, a JSON list, CSV, TSV or plain text."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from ._errors import InputError

LONGEST_ROW = 2_000_000  # characters. Tokenizing takes some hundred bytes for each.
PLAIN_SUFFIXES = ".txt", ".md"
_PASSAGE = 100_000  # characters of a plain text that are tokenized at once
_MOST_TITLE_ROWS = 20
# The columns that each layout needs, and those that it may have. The first that fits counts.
_LAYOUTS = [
    (("messages",), ("system",)),
    (("prompt", "completion"), ("system",)),
    (("instruction", "output"), ("input", "system")),
    (("text",), ()),
]
_EXPECTED = "messages; prompt and completion; instruction and output; or text"
_ROLES = "system", "user", "assistant"
_LINE, _SPACE = re.compile(r"[^\n]*\n|[^\n]+"), re.compile(r"[\s\ufeff]*")
# Numbers stay as they were typed, and pairs show a key that occurs twice.
_JSON = json.JSONDecoder(parse_float=str, parse_int=str, object_pairs_hook=tuple, strict=False)


class Row(NamedTuple):
    line: int
    kind: str  # "messages", "completion", "text", or "passage" for a part of a plain text
    messages: list[dict[str, str]]  # A text is the content of the only one.
    columns: tuple[str, ...] = ()  # that it was made from
    unused: tuple[str, ...] = ()


class _RowError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_rows(path: Path) -> Iterator[Row]:
    if (reader := _READERS.get(path.suffix.lower())) is None:
        raise InputError(f"{path} must be a file whose name ends in one of {', '.join(_READERS)}")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise InputError(f"{path}, line {line}: it is not UTF-8; save the file as that") from None
    if "\0" in text[:1000]:
        raise InputError(f"{path} has a NUL character, so it is not UTF-8 text; save it as that")
    try:
        yield from reader(text)
    except _RowError as error:
        raise InputError(f"{path}, {error}") from None


def _check_size(line: int, characters: int) -> None:
    if characters > LONGEST_ROW:
        raise _RowError(line, f"a row may have up to {LONGEST_ROW:,} characters; split this one")


def _passages(text: str) -> Iterator[Row]:
    start, line, text = 0, 1, text.strip()
    while start < len(text):
        stop = start + _PASSAGE
        if stop < len(text):  # It ends before a blank, so that no word is cut.
            blanks = (text.rfind(blank, start + _PASSAGE // 2, stop) for blank in "\n ")
            stop = next((at for at in blanks if at > 0), stop)
        yield Row(line, "passage", [dict(content=text[start:stop])])
        start, line = stop, line + text.count("\n", start, stop)


def _json_rows(text: str) -> Iterator[Row]:
    """Objects that follow each other, on one line each or on several, perhaps in a list."""

    def after_space(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    at, line, counted = after_space(0), 1, 0
    is_open = text.startswith("[", at)
    at = after_space(at + is_open)
    while at < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if is_open and text[at] == "]":
            is_open, end = False, at + 1
        else:
            try:
                value, end = _JSON.raw_decode(text, at)
            except json.JSONDecodeError as error:
                where = f"line {error.lineno}, column {error.colno}"
                raise _RowError(line, f"it is not JSON: {error.msg} ({where})") from None
            except RecursionError:
                raise _RowError(line, "it is nested too deeply") from None
            _check_size(line, end - at)
            if value != ():
                yield _row(line, _fields(line, value, "a row"))
        at = after_space(end)
        at = after_space(at + text.startswith(",", at))
    if is_open:
        raise _RowError(line, "the file ends before its list does, so it may have been cut short")


def _table_rows(delimiters: str, text: str) -> Iterator[Row]:
    limit = csv.field_size_limit(LONGEST_ROW)
    try:
        skipped, dialect, header = _header(text, delimiters)
        lines = islice((match[0] for match in _LINE.finditer(text)), skipped, None)
        reader, line = csv.reader(lines, strict=True, **dialect), skipped + 1
        try:
            for cells in reader:
                if sorted(_names(cells)) == sorted(header):  # where two exports were joined
                    header = _names(cells)
                elif any(map(str.strip, cells)):
                    yield _table_row(line, header, cells, dialect["delimiter"])
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            _check_size(line, LONGEST_ROW + ("limit" in str(error)))
            raise _RowError(
                line, f'a quote is misplaced or not closed ({error}); within quotes, write ""'
            ) from None
    finally:
        csv.field_size_limit(limit)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _header(text: str, delimiters: str) -> tuple[int, dict[str, Any], list[str]]:
    """The number of lines up to it, the form of its cells, and their names."""
    lines = [match[0][:_PASSAGE] for match in islice(_LINE.finditer(text), _MOST_TITLE_ROWS)]
    rows = {
        delimiter: [
            _names(next(csv.reader([x], delimiter=delimiter, skipinitialspace=True))) for x in lines
        ]
        for delimiter in delimiters
    }
    # A title may be the single word "Text" or "Messages", so a header of one name comes last.
    for least, index, delimiter in product((2, 1), range(len(lines)), delimiters):
        *above, width = (sum(map(bool, names)) for names in rows[delimiter][: index + 1])
        layout = _layout(names := rows[delimiter][index])
        # Under a row that is as wide, a cell "text" is more likely data than a header.
        if layout and width >= least and not (len(layout) == 1 < width and width in above):
            is_spaced = f"{delimiter} " in lines[index]
            return index + 1, dict(delimiter=delimiter, skipinitialspace=is_spaced), names
    raise _RowError(1, f"no header here names the columns {_EXPECTED}. It starts {text[:80]!r}")


def _table_row(line: int, header: list[str], cells: list[str], delimiter: str) -> Row:
    _check_size(line, sum(map(len, cells)))
    if any(header[len(cells) :]) or any(map(str.strip, cells[len(header) :])):
        raise _RowError(
            line,
            f"it has {len(cells)} cells and the header {len(header)}; a cell with {delimiter!r} or "
            "a line break needs quotes",
        )
    fields = _fields(line, tuple(x for x in zip(header, cells, strict=False) if x[0]), "a row")
    if (
        "messages" in fields
        and not fields["messages"].strip()
        and _layout(fields.keys() - {"messages"})
    ):
        del fields["messages"]
    if "messages" in fields:
        try:
            fields["messages"] = _JSON.decode(fields["messages"])
        except (ValueError, RecursionError) as error:
            raise _RowError(line, f"its messages are not JSON: {error}") from None
    return _row(line, fields)


def _fields(line: int, pairs: Any, what: str) -> dict[str, Any]:
    if not isinstance(pairs, tuple):
        raise _RowError(line, f"{what} must be a JSON object, in braces")
    names = _names([name for name, _ in pairs])
    if len(fields := dict(zip(names, (x for _, x in pairs), strict=True))) < len(names):
        twice = next(
            name for name, other in zip(names, [*fields, ""], strict=False) if name != other
        )
        raise _RowError(line, f"{what} has {twice!r} twice")
    return fields


def _layout(names: Any) -> tuple[str, ...]:
    for needed, optional in _LAYOUTS:
        if all(name in names for name in needed):
            return (*needed, *(name for name in optional if name in names))
    return ()


def _text(line: int, name: str, value: Any) -> str:
    if not isinstance(value, str):
        found = "a list or an object" if isinstance(value, list | tuple) else json.dumps(value)
        raise _RowError(line, f"its {name} must be text, not {found}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise _RowError(line, f"its {name} has half a character, {value[error.start]!r}") from None
    return value


def _message(line: int, pairs: Any) -> dict[str, str]:
    fields = _fields(line, pairs, "a message")
    if not {"role", "content"} <= fields.keys():
        raise _RowError(line, f"a message needs a role and a content, and has {[*fields]}")
    if (role := _text(line, "role", fields["role"]).strip().lower()) not in _ROLES:
        raise _RowError(line, f"the role {role!r} is none of {', '.join(_ROLES)}")
    for name in ("tool_calls", "function_call", "reasoning_content"):
        if fields.get(name):
            raise _RowError(line, f"a message has {name}, which training does not take")
    if fields.get("weight", "1") not in ("1", "1.0"):
        raise _RowError(line, "a message has a weight, which training does not take")
    return dict(role=role, content=_text(line, "content", fields["content"]))


def _row(line: int, fields: Mapping[str, Any]) -> Row:
    # A table that was made from rows of several layouts has nulls for what a row lacks.
    if not (columns := _layout([name for name, value in fields.items() if value is not None])):
        found = ", ".join(name + " (null)" * (x is None) for name, x in islice(fields.items(), 20))
        raise _RowError(line, f"a row needs {_EXPECTED}. This one has {found}")
    unused = tuple(name for name in fields if name not in columns and fields[name] is not None)
    texts = {name: _text(line, name, fields[name]) for name in columns if name != "messages"}
    system = [dict(role="system", content=x) for x in [texts.get("system", "")] if x.strip()]
    if columns[0] == "messages":
        if not isinstance(fields["messages"], list):
            raise _RowError(line, "its messages must be a list")
        messages = [_message(line, pairs) for pairs in fields["messages"]]
        if system and messages and messages[0]["role"] == "system":
            if messages[0] != system[0]:
                raise _RowError(
                    line, "it has one system message in a column, and another in messages"
                )
            system = []
        return Row(line, "messages", system + messages, columns, unused)
    if columns[0] == "text":
        return Row(line, "text", [dict(content=texts["text"])], columns, unused)
    prompt = "\n\n".join(x for x in (texts[columns[0]], texts.get("input", "")) if x.strip())
    turns = [dict(role="user", content=prompt), dict(role="assistant", content=texts[columns[1]])]
    is_plain = columns[0] == "prompt" and not system
    return Row(line, "completion" if is_plain else "messages", system + turns, columns, unused)


_READERS: dict[str, Callable[[str], Iterator[Row]]] = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), _json_rows),
    ".csv": partial(_table_rows, ",;\t|"),
    ".tsv": partial(_table_rows, "\t,;|"),
    **dict.fromkeys(PLAIN_SUFFIXES, _passages),
}
