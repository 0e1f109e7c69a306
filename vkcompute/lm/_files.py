"""Files of models and adapters: finding them in a folder or on the hub, reading and writing."""

import codecs
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # This teaches bfloat16 to NumPy.
import numpy as np
import webencodings
from huggingface_hub import errors, hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ._errors import InputError

Location = str | os.PathLike[str]
CONFIG, ADAPTER_CONFIG, TEMPLATE = "config.json", "adapter_config.json", "chat_template.jinja"
TOKENIZER_CONFIG, GENERATION_CONFIG = "tokenizer_config.json", "generation_config.json"
RUN_RECORD = "run.json"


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
        # A mirror's 404 lacks the header by which the client knows a missing file.
        cause = error.__cause__
        is_404 = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404
        if (is_404 and isinstance(error, errors.LocalEntryNotFoundError)) or _is_known_to_lack(
            repository, name
        ):
            return None
        raise InputError(
            f"{repository} is no folder, and the hub did not give its {name}: {error}"
        ) from error
    except (httpx.HTTPError, OSError, RuntimeError) as error:  # The last is the Xet client's.
        raise InputError(
            f"the download of {name} from {repository} broke off ({error}); run this again"
        ) from error


def _is_known_to_lack(repository: str, name: str) -> bool:
    """Whether the hub's local cache shows that the repository has no such file."""
    if not isinstance(try_to_load_from_cache(repository, name), str | None):
        return True
    # `hf download` asks for none, so offline the files that it fetched are taken to be all.
    configs = (try_to_load_from_cache(repository, x) for x in (CONFIG, ADAPTER_CONFIG))
    return is_offline_mode() and any(isinstance(path, str) for path in configs)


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
    """With more than one item of metadata, the file's bytes would differ from run to run."""
    try:
        save_file(tensors, path, metadata or {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def require_empty(folder: Path, but: Sequence[str] = ()) -> None:
    if file := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise InputError(f"--out must be a folder, but {file} is a file")
    others = (path for path in folder.glob("[!.]*") if not any(map(path.match, but)))
    if names := sorted(path.name for path in others):
        raise InputError(f"{folder} already holds {names[0]}; give --out an empty or new folder")


def decoded(
    content: bytes, source: object, encoding: str | None = None, advice: str = "save it as UTF-8"
) -> str:
    """A user's file as text. A byte-order mark counts before the encoding, which is UTF-8."""
    name = encoding or "UTF-8"
    try:
        fallback = webencodings.Encoding(name, codecs.lookup(name))
        text: str = webencodings.decode(content, fallback, errors="strict")[0]
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise InputError(f"{source}, line {line}: it is not {name}; {advice}") from None
    if "\0" in text[:1000]:
        raise InputError(f"{source} has a NUL character, so it is not {name}; {advice}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def fingerprint(paths: Sequence[Path]) -> str:
    """A hash of samples from all over the files, since to read them whole again would be slow."""
    total = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for at in range(0, size, max(4096, size // 1024)):
                file.seek(at)
                total.update(file.read(4096))
    return total.hexdigest()[:16]
