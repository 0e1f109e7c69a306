"""A run's metrics: a table, which is the record, and from it TensorBoard's events and a plot."""

import csv
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ..._base.files import drafting

TABLE, PLOT, EVENTS = "metrics.csv", "loss.png", "tensorboard"
HELD_OUT = "held_out_loss"
_OF_A_STEP = "learning_rate", "grad_norm", "tokens_per_second", "peak_bytes"


def _columns(means: Sequence[str]) -> list[str]:
    """`means` are the objective's, of which the first is the loss."""
    others = [f"{start}{name}" for start in ("", "held_out_") for name in means[1:]]
    return ["step", "loss", *_OF_A_STEP, HELD_OUT, *others]


class Metrics:
    def __init__(self, folder: Path, events: Any, columns: list[str]) -> None:
        self._folder, self._events, self._columns = folder, events, columns
        self._losses: dict[str, dict[int, float]] = {"loss": {}, HELD_OUT: {}}

    def add(self, step: int, values: Mapping[str, float]) -> None:
        with (self._folder / TABLE).open("a", encoding="utf-8") as file:
            cells = (f"{values[name]:.10g}" if name in values else "" for name in self._columns[1:])
            print(step, *cells, sep=",", file=file)
        self.show(step, values)

    def show(self, step: int, values: Mapping[str, float]) -> None:
        """In the events and the plot, but not in the table."""
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=step)
        for name, value in values.items():
            event.summary.value.add(tag=name, simple_value=value)
            if name in self._losses:
                self._losses[name][step] = value
        self._events.write_event(event)
        self._events.flush()

    def sync(self) -> None:
        with (self._folder / TABLE).open("ab") as file:
            os.fsync(file.fileno())

    def plot(self) -> None:
        from matplotlib.figure import Figure  # It is slow to import.

        training, held_out = self._losses["loss"], self._losses[HELD_OUT]
        figure = Figure((7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot([*training], [*training.values()], linewidth=1, label="training")
        if held_out:
            axes.plot([*held_out], [*held_out.values()], "o-", label="held out")
        unit = "pair" if "margin" in self._columns else "target token"
        axes.set(xlabel="Step", ylabel=f"Loss for each {unit}")
        axes.legend()
        with drafting(self._folder) as draft:
            figure.savefig(draft / PLOT)


@contextmanager
def opened_metrics(
    folder: Path, steps: int, loss_before: float | None, means: Sequence[str]
) -> Iterator[Metrics]:
    """With so many steps. A killed run may have written more after its checkpoint."""
    from tensorboardX.event_file_writer import EventsWriter  # It is slow to import.

    lines = (
        (folder / TABLE).read_text("utf-8").splitlines()
        if steps and (folder / TABLE).exists()
        else []
    )
    rows = [*csv.DictReader(lines[: 1 + steps])]
    with drafting(folder) as draft, (draft / TABLE).open("w", encoding="utf-8") as file:
        writer = csv.DictWriter(file, _columns(means), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    (folder / EVENTS).mkdir(exist_ok=True)
    for path in (folder / EVENTS).glob("events.out.tfevents.*"):
        path.unlink()
    with closing(EventsWriter(str((folder / EVENTS / "events").absolute()))) as events:
        metrics = Metrics(folder, events, _columns(means))
        if loss_before is not None:
            metrics.show(0, {HELD_OUT: loss_before})
        for row in rows:
            metrics.show(int(row.pop("step")), {name: float(x) for name, x in row.items() if x})
        yield metrics
