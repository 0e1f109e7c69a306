"""Makes an optimizer of a user's own rule."""

from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any, get_args

import numpy as np

from .._base.checks import finite
from .._kernels.update.rule import MOST_STATES, Rule, StateKind
from ._optimizer import Optimizer
from ._options import Options
from ._parameters import Params
from ._registry import register
from ._settings import CHECKS, COMMON, FLAG, Checks, Settings, checked
from ._state import Progress

_TAKEN_BY_SETTINGS = {"params", "param_names", "step", *Options.__annotations__}
_TAKEN_BY_STATES = {"s", "w", "g", "step", "average", "mask"}
_DECAY: Settings = {"weight_decay": 0.0, "decoupled_weight_decay": False}

_SHADER = """#version 450
#extension GL_GOOGLE_include_directive : require
#include "variant.glsl"
#define STATES {count}
struct Scalars {{ float {fields}; }};
void rule(Scalars s, inout vec4 w, vec4 g{states}) {{
{body}
}}
#include "update.glsl"
"""

Derive = Callable[[Any], Mapping[str, float]]


def _check_names(what: str, names: Mapping[str, Any], taken: set[str]) -> None:
    if not isinstance(names, Mapping):
        raise TypeError(f"{what} must be a dict, not {type(names).__name__}")
    for name in names:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or name in taken:
            raise ValueError(f"{name!r} cannot be the name of one of the {what}")


def _scalars_type(fields: list[str]) -> Any:
    return namedtuple("Scalars", fields)


def _flat(group: Settings, names: tuple[str, ...]) -> dict[str, float]:
    numbers = {name: group[name] for name in names if name != "betas"}
    if "betas" in names:
        numbers["beta1"], numbers["beta2"] = group["betas"]
    return {name: float(value) for name, value in numbers.items()}


def _try_out(rule: Rule, scalars: Any) -> None:
    """An error in the middle of a step would leave it half done."""
    assert rule.function is not None
    with np.errstate(all="ignore"):
        results = rule.function(
            scalars, *(np.ones(2, np.float32) for _ in range(2 + len(rule.states)))
        )
    if np.shape(results) != ((1 + len(rule.states), 2) if rule.states else (2,)):
        raise TypeError("the Python rule must return the new w, and after it each new state")


def define(
    name: str,
    glsl: str,
    *,
    settings: Settings,
    states: Mapping[str, StateKind] | None = None,
    python: Callable[..., Any] | None = None,
    derive: Derive | None = None,
) -> type[Optimizer]:
    """An optimizer class for an elementwise rule; docs/own-rule.md shows one.

    `glsl` updates the vec4s `w` and each state from the gradient `g`. The struct `s` has the
    settings, `step`, and what `derive(s)` returns. `python(s, w, g, *states)` is its twin for the
    CPU. `settings` has the defaults, `lr` among them. `states` says of each whether it is "signed",
    "positive" or "exact", which decides how it is stored in low precision.
    """
    states = {} if states is None else states
    if not (isinstance(name, str) and name.isidentifier() and isinstance(glsl, str)):
        raise TypeError("define takes the name of a class, and then the GLSL as text")
    _check_names("settings", settings, _TAKEN_BY_SETTINGS)
    _check_names("states", states, _TAKEN_BY_STATES)
    if "lr" not in settings:
        raise ValueError("the settings need a default for 'lr'")
    kinds = get_args(StateKind)
    if len(states) > MOST_STATES or not all(kind in kinds for kind in states.values()):
        raise ValueError(f"a rule has up to {MOST_STATES} states, each one of {kinds}")

    decays_itself = "weight_decay" in settings
    defaults, own = {**settings, **({} if decays_itself else _DECAY), **settings}, tuple(settings)
    known = {key: CHECKS[key] for key in (*COMMON, *_DECAY, "lr", "betas")}
    checks: Checks = {
        k: FLAG if isinstance(v, bool) else finite for k, v in settings.items()
    } | known
    first = _flat({key: checked(key, settings[key], checks[key]) for key in own}, own)
    given_type = _scalars_type([*first, "step"])
    derived = () if derive is None else tuple(derive(given_type(**first, step=1.0)))
    scalars_type = _scalars_type([*given_type._fields, *derived])

    def scalars(group: Settings, step: int) -> Any:
        given = given_type(**_flat(group, own), step=float(step))
        more = {} if derive is None else derive(given)
        return scalars_type(*given, *(float(more[key]) for key in derived))

    source = _SHADER.format(
        count=len(states),
        fields=", ".join(scalars_type._fields),
        states="".join(f", inout vec4 {state}" for state in states),
        body=glsl,
    )
    rule = Rule(name, scalars_type, python, tuple(states.values()), source)
    if python is not None:
        _try_out(rule, scalars(dict(settings), 1))

    switches = tuple((state, None) for state in states)

    class Defined(Optimizer):
        _rule, _checks, _states = rule, checks, switches
        _decay_kind = "own" if decays_itself else "as set"

        def __init__(self, params: Params, *args: Any, **options: Any) -> None:
            given = dict(zip(defaults, args, strict=False))
            if len(args) > len(own) or given.keys() & options.keys():
                raise TypeError(f"{name} takes params and then {', '.join(own)}, each once")
            given |= {key: options.pop(key) for key in defaults if key in options}
            super().__init__(params, defaults | given, Options(**options))  # type: ignore[typeddict-item]

        def _scalars(self, group: Settings, now: Progress) -> Any:
            return scalars(group, now.step)

    Defined.__name__ = Defined.__qualname__ = name
    register(Defined)
    return Defined
