"""What makes a function of the step into a schedule that can be checked and saved.

The two schedules that follow the run, rather than the step, are here too.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from itertools import accumulate
from math import inf
from typing import Annotated, Any, Concatenate, ParamSpec, SupportsFloat, get_args, get_origin

from .._array.array import wrap
from .._array.modes import mode, refuse_in_static
from .._array.operands import backend_for
from .._base.checks import below_one, choice, count, finite, non_negative, positive, up_to_one
from .._base.dtypes import FLOAT32

# A loss scale and its inverse both stay normal in float32.
_LEAST, _MOST = 2.0**-100, 2.0**100


class Schedule:
    """A ready-made schedule. Call it with the number of steps taken."""

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self._name = name
        self._arguments = arguments

    def __call__(self, t: int) -> float:
        return _FORMULAS[self._name](t, **self._arguments)

    def _parts(self) -> Iterator["Schedule"]:
        """This schedule, and those inside it."""
        yield self
        for argument in self._flat_arguments():
            if isinstance(argument, Schedule):
                yield from argument._parts()

    def _flat_arguments(self) -> Iterator[Any]:
        for argument in self._arguments.values():
            yield from argument if isinstance(argument, list) else [argument]

    def _landmarks(self) -> Iterator[float]:
        """Its values where a phase begins or ends. It runs no function of the caller's."""
        for part in self._parts():
            arguments = list(part._flat_arguments())
            inner = (a for inside in part._parts() for a in inside._flat_arguments())
            if all(isinstance(a, Schedule) or not callable(a) for a in inner):
                lengths = [a for a in arguments if isinstance(a, int)]
                yield from map(part, {0, *lengths, *accumulate(lengths)})

    def observe(self, metric: SupportsFloat) -> None:
        """Pass a metric to each `ReduceOnPlateau` inside this schedule."""
        listeners = {part for part in self._parts() if type(part).observe != Schedule.observe}
        if not listeners:
            raise TypeError(f"{self} has no ReduceOnPlateau in it")
        for listener in listeners:
            listener.observe(metric)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments.items())
        return f"{self._name}({arguments})"


def _stage(name: str, value: Any) -> Any:
    return value if callable(value) else finite(name, value)


# The type of a formula's argument carries its check.
Count = Annotated[int, count]
Period = Annotated[int, partial(count, least=1)]
Positive = Annotated[float, positive]
Fraction = Annotated[float, up_to_one]
Stage = Annotated[float | Callable[[int], float], _stage]


def stage_at(stage: Stage, t: int) -> float:
    return stage(t) if callable(stage) else stage


def _checked(name: str, value: Any, annotation: Any) -> Any:
    if get_origin(annotation) is Sequence:
        return [_checked(name, item, get_args(annotation)[0]) for item in value]
    check = get_args(annotation)[1] if get_origin(annotation) is Annotated else finite
    return check(name, value)


_Arguments = ParamSpec("_Arguments")
_FORMULAS: dict[str, Callable[..., float]] = {}
FACTORIES: dict[str, Callable[..., Schedule]] = {}


def ready_made(
    formula: Callable[Concatenate[int, _Arguments], float],
) -> Callable[_Arguments, Schedule]:
    """Turns formula(t, *arguments) into factory(*arguments), which gives a function of t."""
    _, *parameters = inspect.signature(formula).parameters.values()
    signature = inspect.Signature(parameters, return_annotation=Schedule)

    @wraps(formula)
    def factory(*args: Any, **kwargs: Any) -> Schedule:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        schedule = Schedule(
            formula.__name__,
            {p.name: _checked(p.name, bound.arguments[p.name], p.annotation) for p in parameters},
        )
        schedule(0)  # The formula refuses arguments that do not go together.
        return schedule

    setattr(factory, "__signature__", signature)  # noqa: B010
    _FORMULAS[formula.__name__], FACTORIES[formula.__name__] = formula, factory
    return factory


class Stateful(Schedule):
    """A schedule that follows the run, and so has a position to save."""

    def _position(self) -> dict[str, Any]:
        raise NotImplementedError

    def _resume(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError

    def _asked_by(self, timeline: Any) -> None:
        pass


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
        self._seen: dict[Any, tuple[int, int]] = {}  # each timeline's counts after a round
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

    def _join(self, timeline: Any) -> None:
        self._seen[timeline] = _counts(timeline)

    def _asked_by(self, timeline: Any) -> None:
        self._seen.setdefault(timeline, _counts(timeline))
        self._caught_up()

    def _caught_up(self, new_round: bool = False) -> float:
        """The scale. It changes only between rounds, so all optimizers undo what the loss had."""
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


def _counts(timeline: Any) -> tuple[int, int]:
    return timeline.steps_taken, timeline.skipped_steps


FACTORIES.update(reduce_on_plateau=ReduceOnPlateau, loss_scale=LossScale)
