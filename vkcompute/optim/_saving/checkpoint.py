"""Snapshots as safetensors files. docs/checkpoints.md describes the format."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any, BinaryIO

import numpy as np

from ..._array.array import Array, read_parts
from ..._array.compute import Compute
from ..._base import safetensors
from ..._base.dtypes import HostArray
from ..._base.files import replacing
from ..._base.slices import PART_ELEMENTS, blocks
from ..._stored import migrate_checkpoint_from_1
from .._core import Core
from .snapshot import Document, Restoration, Source, as_checkpoint_error, json_only, take

FORMAT = "vkcompute.optimizer"
VERSION = 2
_CHECKSUM = "checksum"


def save(core: Core, path: str | os.PathLike[str]) -> None:
    document, tensors = take(core)
    for group in document["groups"]:
        group["extras"] = json_only(group["extras"])
    tensors |= _lists_as_tensors(document)
    text = json.dumps(document, allow_nan=False)
    with replacing(path) as draft, draft.open("wb") as file:
        _write(file, tensors, text)


def _settings_in(document: Document) -> Iterator[tuple[Any, Any]]:
    """The container and key of each setting, and of each half of a pair."""
    for settings in (document["defaults"], *(group["settings"] for group in document["groups"])):
        for name, value in settings.items():
            yield from ((value, 0), (value, 1)) if name == "betas" else [(settings, name)]


def _lists_as_tensors(document: Document) -> dict[str, Array]:
    """Moves listed schedules out of the document. They can be long, and a header is limited."""
    lists: dict[int, tuple[str, list[Any]]] = {}
    for container, key in _settings_in(document):
        if isinstance(values := container[key], list):
            name, _ = lists.setdefault(id(values), (f"list.{len(lists)}", values))
            container[key] = {"schedule": "list", "tensor": name}
    return {name: Compute("cpu").array(np.array(values, float)) for name, values in lists.values()}


def _tensors_as_lists(document: Document, file: Any) -> None:
    read = cache(lambda name: file.get_tensor(name).tolist())
    for container, key in _settings_in(document):
        if isinstance(value := container[key], dict) and value.get("schedule") == "list":
            container[key] = read(value["tensor"])


def _write(file: BinaryIO, tensors: Mapping[str, Array], text: str) -> None:
    forms = {name: (array.shape, array.dtype) for name, array in tensors.items()}
    forms[_CHECKSUM] = (1,), np.dtype(np.uint32)
    metadata = {"format": FORMAT, "format_version": str(VERSION), "state": text}
    positions = safetensors.write_header(file, forms, metadata)
    checksum = zlib.crc32(text.encode())
    for name in sorted(tensors):
        file.seek(positions[name])
        for _, values in read_parts(tensors[name]):
            checksum = zlib.crc32(values.data, checksum)
            file.write(values.data)
    file.seek(positions[_CHECKSUM])
    file.write(checksum.to_bytes(4, "little"))


def load(core: Core, path: str | os.PathLike[str]) -> None:
    with safetensors.opened(path) as file:
        with as_checkpoint_error(os.fspath(path)):
            restoration = Restoration(core, *_read(file))
        restoration.apply()


def _parts(file: Any, name: str) -> Iterator[HostArray]:
    tensor = file.get_slice(name)
    shape = tuple(tensor.get_shape())
    if not shape:
        yield file.get_tensor(name)
    else:
        yield from (tensor[index] for index in blocks(shape, PART_ELEMENTS))


def _read(file: Any) -> tuple[Any, dict[str, Source]]:
    metadata = file.metadata() or {}
    if metadata.get("format") != FORMAT:
        raise ValueError("it is not a checkpoint of a vkcompute optimizer")
    if (version := metadata["format_version"]) not in ("1", "2"):
        raise ValueError(f"its format version is {version}, and this release reads 1 and 2")
    sources = {}
    checksum = zlib.crc32(metadata["state"].encode())
    for name in sorted(set(file.keys()) - {_CHECKSUM}):
        tensor = file.get_slice(name)
        if tensor.get_dtype() not in ("F32", "F64", "BOOL", "I32", "I16", "I8", "U8"):
            raise ValueError(f"tensor {name} is of type {tensor.get_dtype()}")
        shape = tuple(tensor.get_shape())
        sources[name] = Source(shape, partial(_parts, file, name) if all(shape) else list)
        for values in sources[name].parts():
            checksum = zlib.crc32(values.reshape(-1).data, checksum)
    if file.get_tensor(_CHECKSUM).tolist() != [checksum]:
        raise ValueError("it is damaged; its checksum does not match")
    document = json.loads(metadata["state"])
    _tensors_as_lists(document, file)
    if version == "1":
        migrate_checkpoint_from_1(document)
    return document, sources
