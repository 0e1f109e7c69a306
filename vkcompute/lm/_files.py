"""Files of models and adapters: finding them in a folder or on the hub, reading and writing."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # This teaches bfloat16 to NumPy.
import numpy as np
from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ._errors import InputError

Location = str | os.PathLike[str]


def find(source: Location, name: str) -> Path | None:
    """A file of a folder, or else of the hub's repository with that name. None if it has none."""
    folder, repository = Path(source).expanduser(), os.fspath(source)
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.exists():
        raise InputError(f"{repository} is a file; give the folder that it is in")
    try:
        return Path(hf_hub_download(repository, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError:
        raise InputError(f"there is no folder {repository}") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        if not isinstance(try_to_load_from_cache(repository, name), str | None):
            return None  # Offline, the cache remembers that there is no such file.
        raise InputError(
            f"{repository} is no folder, and the hub did not give its {name}: {error}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")


@contextmanager
def opened_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, or is no safetensors file ({error})") from error


def row_reader(path: Path, name: str) -> Callable[[Iterable[int]], Any]:
    """Reads rows of one tensor. The file stays mapped, so only those that are read take memory."""
    file: Any = safe_open(path, framework="numpy")
    table = file.get_slice(name)
    return lambda rows: np.concatenate([table[row : row + 1] for row in map(int, rows)])


def write_tensors(path: Path, tensors: dict[str, Any], **metadata: str) -> None:
    try:
        save_file(tensors, path, {"format": "pt", **metadata})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
