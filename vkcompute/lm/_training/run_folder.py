"""The folder of a fine-tuning run: its record, its checkpoint and its results.

run.json names the checkpoint to resume from, and is replaced only once that is whole. So a run can
be killed at any moment.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..._base.files import drafting, has_drafts, locked
from .._errors import InputError
from .._files import RUN_RECORD, read_json, require_empty, write_json
from .metrics import EVENTS, TABLE

# In format 1, copies of a row could lie on both sides of the split, and there was no `best`.
_FORMAT = 2
_CHECKPOINT, _BEST = "resume-", "best"
REFERENCE = "reference.npz"


class RunFolder:
    """Only the first rank `writes`. The others hold the record, with no access to the disk."""

    def __init__(self, path: Path, record: dict[str, Any], writes: bool) -> None:
        self.path, self.record, self._writes = path, record, writes
        self._as_read = record

    @staticmethod
    def read_record(path: Path | None) -> dict[str, Any]:
        """That of a run which has results, or else a new one."""
        new = dict(vkcompute_run=_FORMAT, step=0, finished=False)
        if path is None:  # A dry run needs none.
            return new
        if not (path / RUN_RECORD).is_file() or "vkcompute_run" not in (
            record := read_json(path / RUN_RECORD)
        ):
            require_empty(path)
            return new
        if record["vkcompute_run"] not in range(1, _FORMAT + 1):
            raise InputError(f"{path} holds the run of a later version of vkcompute")
        if not record["step"]:
            # It starts again, and what it has kept as its best is still its own to replace.
            best = {_BEST: None} if _BEST in record else {}
            require_empty(
                path, but=[RUN_RECORD, REFERENCE, TABLE, EVENTS, f"{_CHECKPOINT}[0-9]*", *best]
            )
            return new | best
        return record

    def require_same(self, name: str, theirs: object, ours: object) -> None:
        if theirs != ours:
            go_on = f". To go on from its result, give {self.path} as the model"
            raise InputError(
                f"{self.path} holds another run, with {name} {theirs} where this has {ours}. Give "
                f"the earlier command to resume that, or another --out"
                + (go_on if self.has_result else "")
            )

    @property
    def has_result(self) -> bool:
        return any(self.path.glob("*.safetensors"))

    @property
    def checkpoint(self) -> Path:
        return self.path / f"{_CHECKPOINT}{self.record['step']}"

    @property
    def best(self) -> Path:
        return self.path / _BEST

    @contextmanager
    def opened(self) -> Iterator[None]:
        """For this process alone."""
        with ExitStack() as stack:
            if self._writes:
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(locked(self.path / ".lock"))
                except TimeoutError:
                    raise InputError(f"another process is training in {self.path}") from None
                if self.read_record(self.path) != self._as_read:
                    raise InputError(f"another process has just trained in {self.path}")
            yield

    def update(self, **changes: Any) -> None:
        """It also deletes the checkpoints that the record no longer names."""
        self.record = self.record | changes
        if not self._writes:
            return
        with drafting(self.path) as draft:
            write_json(draft / RUN_RECORD, self.record)
        for path in [*self.path.glob(f"{_CHECKPOINT}*")]:
            is_ours = path.name[len(_CHECKPOINT) :].isdigit()
            if is_ours and (path != self.checkpoint or self.record["finished"]):
                shutil.rmtree(path)
        if self.record["finished"]:
            (self.path / REFERENCE).unlink(missing_ok=True)

    def save_checkpoint(self, step: int, save: Callable[[Path], None], **changes: Any) -> None:
        """The changes reach the record together with the step."""
        if self._writes:
            with drafting(self.path / f"{_CHECKPOINT}{step}") as draft:
                save(draft)
        self.update(step=step, **changes)

    def save_best(self, step: int, loss: float, save: Callable[[Path], None]) -> None:
        if "best" not in self.record:  # From here on, the folder is this run's.
            if self._writes:
                require_empty(self.best)
            self.update(best=None)
        if self._writes:
            save(self.best)
        self.update(best=dict(step=step, held_out_loss=loss))

    def drop_best(self) -> None:
        if "best" in self.record:
            if self.record["best"]:
                self.update(best=None)
            if self._writes:
                shutil.rmtree(self.best, ignore_errors=True)

    def tidy(self) -> None:
        """After a run that was killed as it finished."""
        if self._writes and (self.checkpoint.exists() or has_drafts(self.path)):
            with self.opened():
                self.update()
