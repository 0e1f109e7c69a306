"""What is kept on disk to save work. Any entry may be missing, damaged or outdated.

An entry is a SHA-256 checksum followed by the data. The checksum also covers the entry's name and
a version, so that a change of version reads as damage, and the next store replaces the entry.
"""

import hashlib
import logging
import os
from pathlib import Path

from .files import replacing

_log = logging.getLogger("vkcompute")
_CHECKSUM_BYTES = 32


def directory() -> Path:
    import platformdirs

    chosen = os.environ.get("VKCOMPUTE_CACHE_DIR")
    return Path(chosen or platformdirs.user_cache_dir("vkcompute", appauthor=False)).expanduser()


class Entry:
    def __init__(self, folder: str, name: str, version: bytes = b"") -> None:
        self.path = directory() / folder / name
        self._version = version

    def _checksum(self, data: bytes) -> bytes:
        return hashlib.sha256(self.path.name.encode() + self._version + data).digest()

    def load(self) -> bytes | None:
        try:
            content = self.path.read_bytes()
        except OSError:
            return None
        checksum, data = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return data if checksum == self._checksum(data) else None

    def store(self, data: bytes) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path) as draft:
                draft.write_bytes(self._checksum(data) + data)
        except OSError as error:
            _log.warning("%s was not cached: %s", self.path, error)
