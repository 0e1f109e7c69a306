"""Writes files atomically and durably, and clears the drafts of writers that were killed."""

import errno
import os
import platform
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_PREFIX, _SUFFIX = ".vkcompute-", ".tmp"
_LOCK, _DRAFT = "lock", "draft"
# Where no lock can tell whether its writer lives, a draft is dead once it has lain this long.
_IDLE_SECONDS = 3600
# How SMB, FUSE and the shares of virtual machines say that they lack a call.
_UNSUPPORTED = {
    errno.EACCES,
    errno.EBADF,
    errno.EINVAL,
    errno.ENOLCK,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EPERM,
}


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft, which takes the file's place only if the block succeeds."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {os.fspath(path)}: its directory does not exist")
    if target.is_dir():
        raise IsADirectoryError(f"cannot save to {os.fspath(path)}: it is a directory")
    _clear_dead_drafts(target.parent)
    with _new_draft(target.parent) as draft:
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("r+b") as file, _where_supported():
            os.fsync(file.fileno())
        with _where_supported():
            draft.chmod(mode)
        os.replace(draft, target)
    if os.name == "posix":  # The new name is durable only once the directory is.
        with _where_supported():
            directory = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _own_prefix() -> str:
    """It names the machine, since on a network's share a lock may be unseen by the others."""
    return f"{_PREFIX}{zlib.crc32(os.fsencode(platform.node())):08x}-"


@contextmanager
def _new_draft(parent: Path) -> Iterator[Path]:
    """An empty file in a hidden folder, which also catches the writer's own temporary files.

    The folder's lock is held until the block ends, or the process does.
    """
    folder = parent / f"{_own_prefix()}{os.urandom(6).hex()}{_SUFFIX}"
    try:
        folder.mkdir()
        with (folder / _LOCK).open("wb") as lock:
            if sys.platform != "win32":  # There, to have a file open is to lock it.
                with _where_supported():
                    fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / _DRAFT).touch()
            yield folder / _DRAFT
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _is_locked(folder: Path) -> bool | None:
    """None if there is no telling."""
    try:
        if sys.platform == "win32":
            (folder / _LOCK).unlink()
        else:
            with (folder / _LOCK).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:
        return None
    return False


def _is_dead(draft: Path) -> bool:
    inside = list(draft.iterdir()) if draft.is_dir() else []
    # A writer takes its lock before it makes anything else.
    if draft.name.startswith(_own_prefix()) and any(path.name != _LOCK for path in inside):
        locked = _is_locked(draft)
        if locked is not None:
            return not locked
    return time.time() - max(path.stat().st_mtime for path in (draft, *inside)) > _IDLE_SECONDS


def _clear_dead_drafts(parent: Path) -> None:
    """As far as it can: they may be another user's, or another save may be clearing them."""
    with suppress(OSError):
        for name in os.listdir(parent):
            if name.startswith(_PREFIX) and name.endswith(_SUFFIX):
                with suppress(OSError):
                    if _is_dead(draft := parent / name):
                        shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
