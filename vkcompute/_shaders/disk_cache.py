"""Compiled shaders on disk. An entry is a SHA-256 checksum followed by the SPIR-V."""

import hashlib
import logging
import os
from pathlib import Path

from .._files import replacing
from .compiler import Source, compile_glsl, compiler_version

_log = logging.getLogger("vkcompute")
_CHECKSUM_BYTES = 32


def directory() -> Path:
    import platformdirs

    chosen = os.environ.get("VKCOMPUTE_CACHE_DIR")
    return Path(chosen or platformdirs.user_cache_dir("vkcompute", appauthor=False)) / "shaders"


def compile_cached(source: Source) -> bytes:
    fingerprint = source.fingerprint()
    key = hashlib.sha256(f"{fingerprint} {compiler_version()}".encode()).hexdigest()
    entry = directory() / key
    code = _load(entry)
    if code is None:
        code = compile_glsl(source)
        if source.fingerprint() == fingerprint:  # An include may have been edited meanwhile.
            _store(entry, code)
    return code


def _checksum(entry: Path, code: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + code).digest()


def _load(entry: Path) -> bytes | None:
    try:
        content = entry.read_bytes()
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(entry, code) else None


def _store(entry: Path, code: bytes) -> None:
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with replacing(entry) as draft:
            draft.write_bytes(_checksum(entry, code) + code)
    except OSError as error:
        _log.warning("The compiled shader was not cached: %s", error)
