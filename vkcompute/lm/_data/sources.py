"""What the user names as data: files, folders, a data set on the hub, or rows in memory."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import InputError
from .._files import Location
from .columns import Columns
from .files import PLAIN_SUFFIXES, SUFFIXES, read_file, suffix_of, without_nulls
from .records import Record

Data = Location | Iterable[Any]

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")
# As in train.jsonl, data/train-00001-of-00002.parquet or train/story.txt, but not train-ride.txt.
_TRAIN, _VALID = (
    re.compile(rf"(.*/)?({x})([-_]?\d[^/]*|[./].*|_sft)?", re.I)
    for x in ("train|training", "valid|validation|val|dev")
)


class Rows(NamedTuple):
    name: str
    rows: Iterable[Any]


class Source(NamedTuple):
    parts: list[Path | Rows]
    name: str
    unread: list[str]  # files or splits that lie beside the parts

    @property
    def is_plain_text(self) -> bool:
        return all(isinstance(x, Path) and suffix_of(x) in PLAIN_SUFFIXES for x in self.parts)

    def records(self, encoding: str | None, columns: Columns) -> Iterator[Record]:
        for part in self.parts:
            if isinstance(part, Path):
                yield from read_file(part, encoding, columns)
            else:
                yield from (Record(part.name, "row", i, x) for i, x in enumerate(part.rows, 1))


def _source(parts: list[Path | Rows], unread: list[str]) -> Source:
    names = [str(x) if isinstance(x, Path) else x.name for x in parts]
    name = ", ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1:,} more files"
    return Source(parts, name, unread)


def locate(data: Data) -> tuple[Source, Source | None]:
    """The data to train on, and any that is set apart for validation."""
    if isinstance(data, Mapping):
        return _splits("the data", data)
    if not isinstance(data, str | os.PathLike | Iterable):
        raise InputError(f"the data must be a path or rows, not {data!r}")
    items = iter([data] if isinstance(data, str | os.PathLike) else data)
    if not isinstance(first := next(items, None), str | os.PathLike):
        return _source([Rows("the data", [] if first is None else chain([first], items))], []), None
    located = [_locate_name(name) for name in (first, *items)]
    sides = [[x for x in side if x] for side in zip(*located, strict=True)]
    training, validation = (
        _source(
            [*dict.fromkeys(p for x in side for p in x.parts)], [n for x in side for n in x.unread]
        )
        for side in sides
    )
    return training, validation if validation.parts else None


def _locate_name(name: Location) -> tuple[Source, Source | None]:
    path = Path(name).expanduser()
    if os.path.isdir(path):
        return _folder(path)
    if os.path.exists(path):
        return _source([path], []), None
    on_hub = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if not on_hub or path.parent.is_dir() or suffix_of(path) in SUFFIXES:
        raise InputError(f"there is no file or folder {str(name)[:200]!r}")
    try:
        import datasets
    except ModuleNotFoundError:
        raise InputError(
            f"there is no file or folder {name}. For a data set on the hub, run: "
            "pip install datasets"
        ) from None
    try:
        return _splits(str(name), datasets.load_dataset(on_hub[1], on_hub[2]))
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} is no file or folder, and the hub did not give it: {error}"
        ) from error


def _splits(name: str, splits: Mapping[str, Any]) -> tuple[Source, Source | None]:
    training, validation = (
        [x for x in splits if kind.fullmatch(str(x))] for kind in (_TRAIN, _VALID)
    )
    if len(training) != 1:
        raise InputError(
            f"{name} needs one split named train, and has {', '.join(map(str, splits))}"
        )
    parts: list[Path | Rows] = [
        Rows(f"{name} ({x})", map(without_nulls, splits[x])) for x in training + validation[:1]
    ]
    unread = [x for x in splits if x not in training + validation[:1]]
    return _source(parts[:1], unread), _source(parts[1:], []) if validation else None


def _folder(folder: Path) -> tuple[Source, Source | None]:
    names = sorted(x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file())
    names = [x for x in names if not re.search(r"(^|/)(\.|__MACOSX/)", x)]
    known = [x for x in names if suffix_of(Path(x)) in SUFFIXES]
    # A few texts beside files of rows are a README or a licence.
    tables = [x for x in known if suffix_of(Path(x)) not in PLAIN_SUFFIXES]
    training = tables if 2 * len(tables) >= len(known) or _named(_TRAIN, tables) else known
    validation = []
    if split := _named(_TRAIN, training):
        training, validation = split, _named(_VALID, training)
    if not training:
        raise InputError(f"{folder} has no file whose name ends in one of {', '.join(SUFFIXES)}")
    read = {*training, *validation}
    unread = [x for x in names if x not in read]
    held_out = _source([folder / x for x in validation], []) if validation else None
    return _source([folder / x for x in training], unread), held_out


def _named(split: re.Pattern[str], names: list[str]) -> list[str]:
    return [name for name in names if split.fullmatch(name)]
