"""The schedule that follows a metric instead of the step."""

from math import inf
from typing import Any, SupportsFloat

from .._array.modes import refuse_in_static
from .._base.checks import below_one, choice, count, finite, non_negative
from ._schedule import FACTORIES, Stateful


class ReduceOnPlateau(Stateful):
    """Multiplies its value by `factor` when a metric stops improving. Feed it with `observe`.

    That happens after more than `patience` observations in a row fail to beat the best by the
    share `threshold` of it. The next `cooldown` observations then do not count. The value never
    falls below `floor`.
    """

    _value: float
    _best: float | None
    _misses: int
    _cooling: int

    def __init__(
        self,
        start: float,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        cooldown: int = 0,
        floor: float = 0.0,
    ) -> None:
        arguments: dict[str, Any] = dict(
            start=finite("start", start),
            mode=choice("mode", mode, ("min", "max")),
            factor=below_one("factor", factor),
            patience=count("patience", patience),
            threshold=non_negative("threshold", threshold),
            cooldown=count("cooldown", cooldown),
            floor=finite("floor", floor),
        )
        super().__init__("reduce_on_plateau", arguments)
        self._resume(arguments["start"], None, 0, 0)

    def __call__(self, t: int) -> float:
        return self._value

    def observe(self, metric: SupportsFloat) -> None:
        refuse_in_static("observe a metric")
        settings = self._arguments
        loss = float(metric) if settings["mode"] == "min" else -float(metric)
        best = self._best
        if -inf < loss < (inf if best is None else best - abs(best) * settings["threshold"]):
            self._best, self._misses = loss, 0
        else:
            self._misses += 1
        if self._cooling:
            self._cooling, self._misses = self._cooling - 1, 0
        if self._misses > settings["patience"]:
            self._value = min(self._value, max(self._value * settings["factor"], settings["floor"]))
            self._cooling, self._misses = settings["cooldown"], 0

    def _position(self) -> dict[str, Any]:
        return dict(value=self._value, best=self._best, misses=self._misses, cooling=self._cooling)

    def _resume(self, value: float, best: float | None, misses: int, cooling: int) -> None:
        self._value = finite("value", value)
        self._best = None if best is None else finite("best", best)
        self._misses = count("misses", misses)
        self._cooling = count("cooling", cooling)


FACTORIES["reduce_on_plateau"] = ReduceOnPlateau
