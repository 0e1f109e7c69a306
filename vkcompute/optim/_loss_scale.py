"""Dynamic loss scaling."""

from typing import Any

from .._array.array import wrap
from .._array.modes import mode, refuse_in_static
from .._array.operands import backend_for
from .._base.checks import below_one, count, positive
from .._base.dtypes import FLOAT32
from ._schedule import FACTORIES, Stateful
from ._timeline import Timeline

# The scale and its inverse both stay normal in float32.
_LEAST, _MOST = 2.0**-100, 2.0**100


class LossScale(Stateful):
    """A `grad_scale` that keeps float16 gradients in range. Multiply the loss by it with `scale`.

    A skipped step multiplies it by `backoff`, and `interval` good ones in a row by `growth`.
    Optimizers that share a loss can share one.
    """

    _value: float
    _good_steps: int

    def __init__(
        self,
        start: float = 65536.0,
        growth: float = 2.0,
        backoff: float = 0.5,
        interval: int = 2000,
    ) -> None:
        arguments: dict[str, Any] = dict(
            start=positive("start", start),
            growth=positive("growth", growth),
            backoff=below_one("backoff", positive("backoff", backoff)),
            interval=count("interval", interval, least=1),
        )
        if arguments["growth"] < 1:
            raise ValueError(f"growth must be at least 1, not {growth}")
        super().__init__("loss_scale", arguments)
        self._seen: dict[Timeline, tuple[int, int]] = {}  # their counts after the last round
        self._resume(start, 0)

    def __call__(self, t: int) -> float:
        return self._value

    @property
    def value(self) -> float:
        """The scale for the next step."""
        refuse_in_static("read the loss scale")
        return self._caught_up()

    def scale(self, loss: Any) -> Any:
        """The loss times the scale. It works in a captured function too."""
        scale = self._caught_up(new_round=True)
        if mode.capture is None or not mode.capture.is_static:
            return loss * scale

        def begin_round() -> bool:
            nonlocal scale
            scale = self._caught_up(new_round=True)
            return True

        # As a condition, it comes before the optimizer reads its settings.
        mode.capture.conditions.append(begin_round)
        return loss * wrap(backend_for([loss]).fed((), FLOAT32, lambda _: [scale]))

    def _join(self, timeline: Timeline) -> None:
        self._seen[timeline] = _counts(timeline)

    def _asked_by(self, timeline: Timeline) -> None:
        self._seen.setdefault(timeline, _counts(timeline))
        self._caught_up()

    def _caught_up(self, new_round: bool = False) -> float:
        """It changes only between rounds, so that all optimizers unscale by what the loss had."""
        changes = {}
        for timeline, (good, skipped) in self._seen.items():
            timeline.settle()
            changes[timeline] = timeline.steps_taken - good, timeline.skipped_steps - skipped
        steps = [sum(change) for change in changes.values()]
        if not any(steps) or not (new_round or all(steps) or max(steps) > 1):
            return self._value
        self._seen = {t: _counts(t) for t, change in changes.items() if any(change)}
        good, skipped = map(max, zip(*changes.values(), strict=True))
        settings = self._arguments
        self._good_steps = 0 if skipped else self._good_steps + good
        if skipped:
            self._value = max(self._value * settings["backoff"], _LEAST)
        elif self._good_steps >= settings["interval"]:
            self._value, self._good_steps = min(self._value * settings["growth"], _MOST), 0
        return self._value

    def _position(self) -> dict[str, Any]:
        return dict(value=self._caught_up(), good_steps=self._good_steps)

    def _resume(self, value: float, good_steps: int) -> None:
        self._value = positive("value", value)
        self._good_steps = count("good_steps", good_steps)


def _counts(timeline: Timeline) -> tuple[int, int]:
    return timeline.steps_taken, timeline.skipped_steps


FACTORIES["loss_scale"] = LossScale
