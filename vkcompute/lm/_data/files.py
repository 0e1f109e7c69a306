"""Reads records from files: JSON Lines, a JSON list, CSV, TSV, Parquet or plain text."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

from .._errors import InputError
from .._files import decoded
from .columns import Columns, normalized
from .records import LONGEST_ROW, TOO_LONG, BadRow, Passage, Record, parse_json_start

PLAIN_SUFFIXES = ".txt", ".md"
_PASSAGE = 100_000  # characters of a plain text that are tokenized at once
_MOST_TITLE_ROWS = 20
_LINE, _SPACE = re.compile(r"[^\n]*\n|[^\n]+"), re.compile(r"[\s\ufeff]*")
_CHATS_AS_LISTS = re.compile(r'\[\s*\{\s*"(role|from)"[^\n]*\]\s*\[')
_NEXT_ROW = re.compile(r"\n(?=[^\s}\]])|\Z")


class _UnreadableError(ValueError):
    """A fault after which there is no telling where the next row starts."""

    def __init__(self, line: int, problem: object) -> None:
        super().__init__(f"line {line}: {problem}")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, encoding: str | None, columns: Columns) -> Iterator[Record]:
    if (suffix := suffix_of(path)) not in SUFFIXES:
        raise InputError(
            f"{path} must be a file whose name ends in one of {', '.join(SUFFIXES)}. "
            "Save a spreadsheet as CSV"
        )
    content = path.read_bytes()
    if path.suffix.lower() == ".gz":
        try:
            content = gzip.decompress(content)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path} is damaged, or is no gzip file ({error})") from None
    if suffix == ".parquet":
        yield from _parquet_rows(path, content)
        return
    text = decoded(content, path, encoding, "name its own, as in --encoding cp1252 or utf-16-le")
    del content
    try:
        for line, value in _TEXT_READERS[suffix](text, columns):
            yield Record(str(path), "line", line, value)
    except _UnreadableError as error:
        raise InputError(f"{path}, {error}") from None


def without_nulls(value: Any) -> Any:
    """Arrow gives each object all the keys of the others, with nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(x) for key, x in value.items() if x is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


def _parquet_rows(path: Path, content: bytes) -> Iterator[Record]:
    import pyarrow.parquet  # It is slow to import.

    try:
        batches = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).iter_batches(1024)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Record(str(path), "row", number, without_nulls(row))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is damaged, or is no Parquet file ({error})") from None


def _passages(text: str, columns: Columns) -> Iterator[tuple[int, Any]]:
    if len(columns.layout(tuple(map(normalized, text[:1000].partition("\n")[0].split("\t"))))) > 1:
        raise _UnreadableError(
            1, "it looks like the header of a table; if so, end the name in .tsv"
        )
    start, line, text = 0, 1, text.strip()
    while start < len(text):
        stop = start + _PASSAGE
        if stop < len(text):  # It ends before a blank, so that no word is cut.
            blanks = (text.rfind(blank, start + _PASSAGE // 2, stop) for blank in "\n ")
            stop = next((at for at in blanks if at > 0), stop)
        yield line, Passage(text[start:stop], is_last=stop >= len(text))
        start, line = stop, line + text.count("\n", start, stop)


def _json_value(text: str, start: int) -> tuple[Any, int]:
    """The value that starts there, and where it ends.

    It decodes a window that grows, since an error costs as much as all the text before it.
    """
    size = 4096
    while True:
        window = text[start : start + size]
        try:
            value, length = parse_json_start(window)
            return value, start + length
        except json.JSONDecodeError as error:
            is_cut = error.pos > size - 10 or error.msg.startswith("Unterminated")
            if len(window) < size or not is_cut:
                below = f", {error.lineno - 1} lines further down" if error.lineno > 2 else ""
                raise BadRow(f"it is not JSON: {error.msg} (column {error.colno}{below})") from None
        if size == LONGEST_ROW:
            raise BadRow(TOO_LONG)
        size = min(4 * size, LONGEST_ROW)


def _json_rows(text: str, _: Columns) -> Iterator[tuple[int, Any]]:
    """Objects that follow each other, on one line each or on several, perhaps in a list."""

    def after(pattern: re.Pattern[str], at: int) -> int:
        return pattern.search(text, at).end()  # type: ignore[union-attr]

    at, line, counted = after(_SPACE, 0), 1, 0
    is_open = text.startswith("[", at) and not _CHATS_AS_LISTS.match(text, at)
    if is_open:
        at = after(_SPACE, at + 1)
    while at < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if is_open and text[at] == "]":
            is_open, end = False, at + 1
        else:
            try:
                value, end = _json_value(text, at)
            except BadRow as problem:
                if is_open:
                    raise _UnreadableError(line, problem) from None
                value, end = problem, after(_NEXT_ROW, at)
            if value != {}:
                yield line, value
        at = after(_SPACE, end)
        if text.startswith(",", at):
            at = after(_SPACE, at + 1)
    if is_open:
        raise _UnreadableError(
            line, "the file ends before its list does, so it may have been cut short"
        )


def _table_rows(delimiters: str, text: str, columns: Columns) -> Iterator[tuple[int, Any]]:
    limit = csv.field_size_limit(LONGEST_ROW)
    try:
        skipped, dialect, header = _header(text, delimiters, columns)
        lines = islice((match[0] for match in _LINE.finditer(text)), skipped, None)
        reader = csv.reader(lines, strict=True, **dialect)
        while True:
            line = skipped + reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                problem = f'a quote is misplaced or not closed ({error}); within quotes, write ""'
                problem = TOO_LONG if "limit" in str(error) else problem
                if skipped + reader.line_num > line:
                    raise _UnreadableError(line, problem) from None
                yield line, BadRow(problem)
                continue
            if sorted(map(normalized, cells)) == sorted(header):  # where two exports were joined
                header = [*map(normalized, cells)]
            elif any(map(str.strip, cells)):
                if dialect["delimiter"] == "\t":
                    _check_no_rows_swallowed(line, cells)
                yield line, _table_row(header, cells, dialect["delimiter"])
    finally:
        csv.field_size_limit(limit)


def _check_no_rows_swallowed(line: int, cells: list[str]) -> None:
    """Many programs write TSV without quoting, and then a quote is only a character."""
    first, *others = "\t".join(cells).split("\n")
    rows = [x.split("\t") for x in (first, *others) if x.strip()]
    if (
        len(cells) > 1
        and len(rows) > 1
        and all(len(x) == len(cells) and x[0].strip() for x in rows)
    ):
        raise _UnreadableError(
            line,
            f"a cell opens a quote that closes {len(others)} lines further down, and those lines "
            'look like rows. If they are, put the cell in quotes and write "" for its own. If '
            "they are not, save the table as CSV",
        )


def _header(text: str, delimiters: str, columns: Columns) -> tuple[int, dict[str, Any], list[str]]:
    """The number of lines up to it, the form of its cells, and their names."""
    lines = [match[0][:_PASSAGE] for match in islice(_LINE.finditer(text), _MOST_TITLE_ROWS)]

    def names_in(line: str, delimiter: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        return [*map(normalized, cells)]

    rows = {delimiter: [names_in(x, delimiter) for x in lines] for delimiter in delimiters}
    # A title may be the single word "Text" or "Messages", so a header of one name comes last.
    for least, index, delimiter in product((2, 1), range(len(lines)), delimiters):
        *above, width = (sum(map(bool, names)) for names in rows[delimiter][: index + 1])
        layout = columns.layout(tuple(names := rows[delimiter][index]))
        # Under a row that is as wide, a cell "text" is more likely data than a header.
        is_data = len(layout) == 1 and width > 1 and width in above
        if layout and width >= least and not is_data:
            is_spaced = f"{delimiter} " in lines[index]
            return index + 1, dict(delimiter=delimiter, skipinitialspace=is_spaced), names
    raise _UnreadableError(
        1,
        f"no header here names the columns {columns.expected}. "
        f"It starts {text[:80]!r}{columns.advice}",
    )


def _table_row(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BadRow:
    if sum(map(len, cells)) > LONGEST_ROW:
        return BadRow(TOO_LONG)
    if any(header[len(cells) :]) or any(map(str.strip, cells[len(header) :])):
        return BadRow(
            f"it has {len(cells)} cells and the header {len(header)}; a cell with {delimiter!r} or "
            "a line break needs quotes"
        )
    fields = {name: cell for name, cell in zip(header, cells, strict=False) if name}
    if len(fields) < len(header) - header.count(""):
        return BadRow(f"the header has {max(fields, key=header.count)!r} twice")
    return fields


_TEXT_READERS: dict[str, Callable[[str, Columns], Iterator[tuple[int, Any]]]] = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), _json_rows),
    ".csv": partial(_table_rows, ",;\t|"),
    ".tsv": partial(_table_rows, "\t,;|"),
    **dict.fromkeys(PLAIN_SUFFIXES, _passages),
}
SUFFIXES = *_TEXT_READERS, ".parquet"
