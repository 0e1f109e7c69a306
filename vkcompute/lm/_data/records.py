"""A row as its source gives it, before its meaning is known."""

import json
from collections import Counter
from typing import Any, NamedTuple

from .._errors import InputError

LONGEST_ROW = 2_000_000  # characters. Tokenizing takes some hundred bytes for each.
TOO_LONG = f"a row may have up to {LONGEST_ROW:,} characters; split this one"


class BadRow(InputError):
    """One row cannot be used, and the others may be."""


class Passage(NamedTuple):
    """A part of a plain text."""

    text: str
    is_last: bool


class Record(NamedTuple):
    source: str
    unit: str  # "line" or "row"
    number: int
    value: Any  # its fields by name, a `Passage` or a `BadRow`


class _Decimal(float):
    """As text it stays as it was typed, so that 4.50 does not become 4.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise BadRow(f"it has {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} twice")
    return fields


_JSON = json.JSONDecoder(parse_float=_Decimal, object_pairs_hook=_object, strict=False)


def parse_json_start(text: str) -> tuple[Any, int]:
    """The first value, and its length."""
    try:
        return _JSON.raw_decode(text)
    except RecursionError:
        raise BadRow("it is nested too deeply") from None


def parsed(value: Any, name: str) -> Any:
    """A list or an object, which a table's cell or another program may hold as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return _JSON.decode(value)
    except (ValueError, RecursionError) as error:
        raise BadRow(f"its {name} are not JSON: {error}") from None
