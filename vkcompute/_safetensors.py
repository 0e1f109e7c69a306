"""safetensors, imported on first use and with our errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ._dtypes import HostArray
from ._errors import CheckpointError


def write(path: Path, tensors: dict[str, HostArray], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write in {path.parent}: {error}") from error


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
