"""What the user names as data: files, folders, a data set on the hub, or rows in memory."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import InputError
from .._files import ADAPTER_CONFIG, CONFIG, RUN_RECORD, Location
from .columns import Columns
from .files import PLAIN_SUFFIXES, SUFFIXES, read_file, suffix_of, without_nulls
from .records import Record

Data = Location | Iterable[Any]

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "training"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "validation"),
    "test": "test",
}
# A folder with one of these holds a run or a model, and no data.
_NOT_DATA = RUN_RECORD, CONFIG, ADAPTER_CONFIG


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


class _Part(NamedTuple):
    split: str | None  # one of the values of _SPLITS, or None if it is never read
    name: str
    content: Path | Rows


def _source(parts: list[_Part], split: str, unread: list[str]) -> Source | None:
    contents = [*dict.fromkeys(x.content for x in parts if x.split == split)]
    names = [str(x) if isinstance(x, Path) else x.name for x in contents]
    name = ", ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1:,} more files"
    return Source(contents, name, unread) if contents else None


def locate(data: Data) -> tuple[Source, Source | None]:
    """The data to train on, and any that is set apart for validation."""
    parts = _parts(data)
    unread = [x.name for x in parts if x.split in (None, "test")]
    if (training := _source(parts, "training", unread)) is None:
        raise InputError(
            f"the data has no split to train on, but only {', '.join(x.name for x in parts)}"
        )
    return training, _source(parts, "validation", [])


def locate_held_out(data: Data) -> Source:
    """Its validation split, or else its test split, or else all of it."""
    parts = _parts(data)
    return next(filter(None, (_source(parts, x, []) for x in ("validation", "test", "training"))))


def _parts(data: Data) -> list[_Part]:
    if isinstance(data, Mapping):
        return _splits("the data", data)
    if hasattr(data, "columns") and hasattr(data, "to_dict"):  # A DataFrame iterates over names.
        data = data.to_dict("records")
    if not isinstance(data, str | os.PathLike | Iterable):
        raise InputError(f"the data must be a path or rows, not {data!r}")
    items = iter([data] if isinstance(data, str | os.PathLike) else data)
    if isinstance(first := next(items, None), str | os.PathLike):
        return [part for name in (first, *items) for part in _named(name)]
    return [_Part("training", "", Rows("the data", chain([] if first is None else [first], items)))]


def _named(name: Location) -> list[_Part]:
    path = Path(name).expanduser()
    if os.path.isdir(path):
        return _folder(path)
    if os.path.exists(path):
        return [_Part("training", path.name, path)]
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
        splits = datasets.load_dataset(on_hub[1], on_hub[2])
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} is no file or folder, and the hub did not give it: {error}"
        ) from error
    return _splits(str(name), splits)


def _split_of(name: str) -> str | None:
    """By the last word that names one, as in faq_test.jsonl or data/train-00001.parquet."""
    return next(
        (_SPLITS[x] for x in reversed(re.findall("[a-z]+", name.lower())) if x in _SPLITS), None
    )


def _splits(name: str, splits: Mapping[str, Any]) -> list[_Part]:
    parts = [
        _Part(_split_of(str(x)), str(x), Rows(f"{name} ({x})", map(without_nulls, splits[x])))
        for x in splits
    ]
    if [x.split for x in parts].count("training") > 1 or not any(x.split for x in parts):
        raise InputError(
            f"{name} needs one split named train, and has {', '.join(map(str, splits))}"
        )
    return parts


def _files_in(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file():
            yield path
        elif (
            not path.is_symlink()
            and path.name != "__MACOSX"
            and not any((path / x).exists() for x in _NOT_DATA)
        ):
            yield from _files_in(path)


def _folder(folder: Path) -> list[_Part]:
    paths = {path.relative_to(folder).as_posix(): path for path in _files_in(folder)}
    known = [name for name, path in paths.items() if suffix_of(path) in SUFFIXES]
    tables = {
        name: _split_of(name) for name in known if suffix_of(paths[name]) not in PLAIN_SUFFIXES
    }
    # A story may be called train-ride.txt, so only the whole name of a text or its folder counts.
    texts = {
        name: _SPLITS.get(re.split("[./]", name.lower())[0]) for name in known if name not in tables
    }
    # A few texts beside files of rows are a README or a licence.
    splits = tables if len(tables) >= len(texts) or any(tables.values()) else tables | texts
    if not splits:
        raise InputError(f"{folder} has no file whose name ends in one of {', '.join(SUFFIXES)}")
    if "training" not in splits.values():
        splits = {name: split or "training" for name, split in splits.items()}
    return [_Part(splits.get(name), name, path) for name, path in paths.items()]
