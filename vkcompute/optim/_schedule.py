"""What makes a plain function of the step into a schedule that can be checked and saved."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from itertools import accumulate
from typing import Annotated, Any, Concatenate, ParamSpec, SupportsFloat, get_args, get_origin

from .._base.checks import count, finite, positive, up_to_one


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
