"""safetensors, imported on first use and with our errors."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

from .dtypes import DType, HostArray
from .errors import CheckpointError
from .tensor import Shape

_LARGEST_HEADER = 10**8  # that the library reads


def write(path: Path, tensors: dict[str, HostArray], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write in {path.parent}: {error}") from error


def write_header(
    file: BinaryIO, tensors: Mapping[str, tuple[Shape, DType]], metadata: dict[str, str]
) -> dict[str, int]:
    """Begin a file, and return the position at which each tensor's bytes belong.

    This is for tensors that come in pieces. The library wants them all in host memory at once.
    """
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    # With the widest types first, every tensor is aligned.
    for name in sorted(tensors, key=lambda name: (-tensors[name][1].itemsize, name)):
        shape, dtype = tensors[name]
        code = "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        start, end = end, end + prod(shape) * dtype.itemsize
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise OSError(f"the settings take {len(text):,} bytes, too many for a safetensors header")
    file.write(len(text).to_bytes(8, "little") + text)
    return {name: 8 + len(text) + header[name]["data_offsets"][0] for name in tensors}


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    name = os.fspath(path)
    open(name, "rb").close()  # For Python's own errors about a missing file or a directory.
    try:
        with safe_open(name, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise CheckpointError(
            f"cannot load {name}: it is damaged or no checkpoint ({error})"
        ) from error
