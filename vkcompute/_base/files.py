"""Writes files atomically and durably, and clears the drafts of writers that were killed."""

import errno
import os
import platform
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

_PREFIX, _SUFFIX = ".vkcompute-", ".tmp"
_LOCK, _DRAFT, _SAMPLE = "lock", "draft", "sample"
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
    with drafting(target.parent) as draft:
        yield draft / target.name


@contextmanager
def drafting(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty folder for new files. They move into `folder` only if the block succeeds.

    JSON files go last, since they tell a reader that the rest is there.
    """
    parent = Path(folder)
    parent.mkdir(parents=True, exist_ok=True)
    _clear_dead_drafts(parent)
    with _new_draft(parent) as draft:
        yield draft
        files = sorted(filter(Path.is_file, draft.rglob("*")), key=lambda x: x.suffix == ".json")
        targets = [parent / path.relative_to(draft) for path in files]
        for path, target in zip(files, targets, strict=True):
            with path.open("r+b") as file, _where_supported():
                os.fsync(file.fileno())
            with _where_supported():  # Some writers leave a file readable by its owner alone.
                path.chmod((target if target.exists() else draft.parent / _SAMPLE).stat().st_mode)
        for path, target in zip(files, targets, strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(path, target)
    if os.name == "posix":  # The new names are durable only once the directory is.
        with _where_supported():
            directory = os.open(parent, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except NotImplementedError:  # filelock's word for it
        pass
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _own_prefix() -> str:
    """The start of this machine's drafts' names. On a network share, others may miss its locks."""
    return f"{_PREFIX}{zlib.crc32(os.fsencode(platform.node())):08x}-"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds a lock on this file, if its file system has locks. TimeoutError if another holds it."""
    with ExitStack() as stack:
        with _where_supported():
            stack.enter_context(_lock(path))
        yield


def _lock(path: Path) -> Any:
    """Takes a file lock without waiting. It is held until it is released, or the process ends."""
    from filelock import FileLock  # It is slow to import.

    return FileLock(path).acquire(timeout=0)


@contextmanager
def _new_draft(parent: Path) -> Iterator[Path]:
    hidden = parent / f"{_own_prefix()}{os.urandom(6).hex()}{_SUFFIX}"
    with ExitStack() as afterwards:
        afterwards.callback(shutil.rmtree, hidden, ignore_errors=True)
        hidden.mkdir()
        with suppress(TimeoutError):  # A share may refuse every lock.
            afterwards.enter_context(locked(hidden / _LOCK))
        (hidden / _SAMPLE).touch()  # It shows the mode of a new file.
        (hidden / _DRAFT).mkdir()
        yield hidden / _DRAFT


def _is_dead(hidden: Path) -> bool:
    inside = [*hidden.rglob("*")] if hidden.is_dir() else []
    # A writer takes its lock before it makes anything else.
    if hidden.name.startswith(_own_prefix()) and any(path.name != _LOCK for path in inside):
        try:
            with _where_supported(), _lock(hidden / _LOCK):
                return True
        except TimeoutError:
            return False
    return time.time() - max(path.stat().st_mtime for path in (hidden, *inside)) > _IDLE_SECONDS


def has_drafts(folder: Path) -> bool:
    return any(folder.glob(f"{_PREFIX}*{_SUFFIX}"))


def _clear_dead_drafts(parent: Path) -> None:
    """Errors are ignored: a draft may be another user's, or another save may be clearing it."""
    with suppress(OSError):
        for name in os.listdir(parent):
            if name.startswith(_PREFIX) and name.endswith(_SUFFIX):
                with suppress(OSError):
                    if _is_dead(draft := parent / name):
                        if draft.is_dir():
                            shutil.rmtree(draft)
                        else:
                            draft.unlink()
