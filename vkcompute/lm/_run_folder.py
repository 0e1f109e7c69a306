"""The folder of a fine-tuning run: its record, its checkpoint and its metrics.

run.json names the checkpoint to resume from, and is replaced only once that is whole. So a run can
be killed at any moment.
"""

import csv
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .._base.files import drafting, locked
from ._errors import InputError
from ._files import read_json, write_json

_FORMAT = 1
_RECORD, _METRICS, _PLOT, _CHECKPOINT = "run.json", "metrics.csv", "loss.png", "resume-"
_COLUMNS = "step,loss,learning_rate,grad_norm,tokens_per_second,peak_bytes"


def require_empty(folder: Path, but: Sequence[str] = ()) -> None:
    if file := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise InputError(f"--out must be a folder, but {file} is a file")
    others = (path for path in folder.glob("[!.]*") if not any(map(path.match, but)))
    if names := sorted(path.name for path in others):
        raise InputError(f"{folder} already holds {names[0]}; give --out an empty or new folder")


def quantization_of(adapter: str) -> str | None:
    """That of the weights on which the adapter in this folder was trained, if that is known."""
    path = Path(adapter).expanduser() / _RECORD
    return read_json(path).get("identity", {}).get("--quantize") if path.is_file() else None


class RunFolder:
    """`identity` has all that decides the result. Only a run with the same one is resumed."""

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path, self._identity = path, identity
        self.record = self._read()

    def _read(self) -> dict[str, Any]:
        new = dict(vkcompute_run=_FORMAT, identity=self._identity, step=0, finished=False)
        if not (self.path / _RECORD).is_file() or "vkcompute_run" not in (
            record := read_json(self.path / _RECORD)
        ):
            require_empty(self.path)
            return new
        if record["vkcompute_run"] != _FORMAT:
            raise InputError(f"{self.path} holds the run of a later version of vkcompute")
        if not record["step"]:  # It has no results.
            require_empty(self.path, but=[_RECORD, _METRICS, f"{_CHECKPOINT}[0-9]*"])
            return new
        for name, value in self._identity.items():
            self.require_same(name, record["identity"].get(name), value)
        return record

    def require_same(self, name: str, theirs: object, ours: object) -> None:
        if theirs != ours:
            raise InputError(
                f"{self.path} holds another run, with {name} {theirs} where this has {ours}. Give "
                "the earlier command to resume that, or another --out"
            )

    @contextmanager
    def opened(self) -> Iterator[None]:
        """For this process alone. It drops what a killed run wrote after its checkpoint."""
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.path / ".lock"))
            except TimeoutError:
                raise InputError(f"another process is training in {self.path}") from None
            if self._read() != self.record:
                raise InputError(f"another process has just trained in {self.path}")
            self.update()
            metrics = self.path / _METRICS
            lines = metrics.read_text("utf-8").splitlines()[1:] if metrics.exists() else []
            with drafting(self.path) as draft:
                kept = [_COLUMNS, *lines[: self.record["step"]], ""]
                (draft / _METRICS).write_text("\n".join(kept), "utf-8")
            yield

    @property
    def checkpoint(self) -> Path:
        return self.path / f"{_CHECKPOINT}{self.record['step']}"

    def update(self, **changes: Any) -> None:
        self.record = self.record | changes
        with drafting(self.path) as draft:
            write_json(draft / _RECORD, self.record)
        for path in [*self.path.glob(f"{_CHECKPOINT}*")]:
            is_ours = path.name[len(_CHECKPOINT) :].isdigit()
            if is_ours and (path != self.checkpoint or self.record["finished"]):
                shutil.rmtree(path)

    def save_checkpoint(self, step: int, save: Callable[[Path], None], **changes: Any) -> None:
        """The changes reach the record together with the step."""
        with drafting(self.path / f"{_CHECKPOINT}{step}") as draft:
            save(draft)
        with (self.path / _METRICS).open("ab") as file:
            os.fsync(file.fileno())
        self.update(step=step, **changes)

    def log(self, metrics: Mapping[str, float]) -> None:
        with (self.path / _METRICS).open("a", encoding="utf-8") as file:
            print(*(f"{metrics[name]:.10g}" for name in _COLUMNS.split(",")), sep=",", file=file)

    def plot(self, held_out: Mapping[int, float]) -> None:
        """`held_out` has losses by step."""
        from matplotlib.figure import Figure  # It is slow to import.

        with (self.path / _METRICS).open(encoding="utf-8") as file:
            losses = {int(row["step"]): float(row["loss"]) for row in csv.DictReader(file)}
        figure = Figure((7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot([*losses], [*losses.values()], linewidth=1, label="training")
        if held_out:
            axes.plot([*held_out], [*held_out.values()], "o", label="held out")
        axes.set(xlabel="Step", ylabel="Loss for each target token")
        axes.legend()
        with drafting(self.path) as draft:
            figure.savefig(draft / _PLOT)


class UnwrittenFolder(RunFolder):
    """What the ranks other than 0 have: the record, with no access to the disk."""

    def __init__(self, path: Path, record: dict[str, Any]) -> None:
        self.path, self.record = path, record

    @contextmanager
    def opened(self) -> Iterator[None]:
        yield

    def update(self, **changes: Any) -> None:
        self.record = self.record | changes

    def save_checkpoint(self, step: int, save: Callable[[Path], None], **changes: Any) -> None:
        self.update(step=step, **changes)

    def log(self, metrics: Mapping[str, float]) -> None:
        pass

    def plot(self, held_out: Mapping[int, float]) -> None:
        pass
