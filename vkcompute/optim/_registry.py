"""Optimizers by name: the built-in ones, and those that users make of their own rules."""

from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

import numpy as np

from .._base.checks import finite
from .._kernels.update.rule import MOST_STATES, Rule, StateKind
from ._core import State
from ._optimizer import Optimizer, core_of
from ._parameters import Params
from ._saving.config import arguments, report_unused_settings
from ._settings import CHECKS, COMMON, FLAG, Checks, Options, Settings, checked

_defined: dict[str, type[Optimizer]] = {}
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


def _descendants(base: type[Optimizer]) -> Iterator[type[Optimizer]]:
    for subclass in base.__subclasses__():
        if subclass.__module__.startswith(f"{__package__}.") and subclass.__module__ != __name__:
            yield subclass
            yield from _descendants(subclass)


def classes() -> dict[str, type[Optimizer]]:
    return {cls.__name__: cls for cls in _descendants(Optimizer)}


def _plain(name: str) -> str:
    return name.strip().lower().replace("_", "").replace("-", "")


def __getattr__(name: str) -> type[Optimizer]:
    """This is where pickle finds a user's class."""
    if name not in _defined:
        raise AttributeError(f"no optimizer {name!r} has been made with optim.define")
    return _defined[name]


def _find(name: str) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"the name of the optimizer must be a string, not {name!r}")
    known = classes() | _defined
    for own_name, cls in known.items():
        if _plain(own_name) == _plain(name):
            return cls
    raise ValueError(f"there is no optimizer {name!r}; there are {', '.join(sorted(known))}")


def get(name: str, params: Params, **settings: Any) -> Optimizer:
    """Make an optimizer by its class's name, in any letter case."""
    optimizer: Optimizer = _find(name)(params, **settings)
    return optimizer


def from_config(config: Mapping[str, Any], params: Params, **overrides: Any) -> Optimizer:
    """Rebuild an optimizer from `get_config()`. Keywords, such as `device`, replace its defaults.

    `params` has the config's groups, or is flat and is then split into them.
    """
    if not isinstance(config, Mapping) or "optimizer" not in config:
        raise ValueError("a config is a dict with the key 'optimizer', as get_config() gives")
    if unknown := config.keys() - {"optimizer", "settings", "groups"}:
        keys = sorted(map(str, unknown))
        raise ValueError(f"the config has the keys {keys}; put them under 'settings'")
    cls = _find(config["optimizer"])
    groups, settings = arguments(config, params)
    settings = {name: value for name, value in settings.items() if name not in cls.fixed}
    optimizer: Optimizer = cls(groups, **settings | overrides)
    report_unused_settings(config, core_of(optimizer))
    return optimizer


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
    """Runs a user's Python rule once, since an error within a step would leave that half done."""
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

    def scalars_at(group: Settings, step: int) -> Any:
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
        _try_out(rule, scalars_at(dict(settings), 1))

    def initialize(self: Optimizer, params: Params, *args: Any, **options: Any) -> None:
        given = dict(zip(defaults, args, strict=False))
        if len(args) > len(own) or given.keys() & options.keys():
            raise TypeError(f"{name} takes params and then {', '.join(own)}, each once")
        given |= {key: options.pop(key) for key in defaults if key in options}
        Optimizer.__init__(self, params, defaults | given, options)

    if _plain(name) in map(_plain, classes()):
        raise ValueError(f"{name} is the name of a built-in optimizer")
    members = dict(rule=rule, states=tuple(map(State, states)), checks=checks, __init__=initialize)
    scalars = staticmethod(lambda group, now: scalars_at(group, now.step))
    # It replaces an earlier class of that name.
    _defined[name] = type(name, (Optimizer,), dict(members, scalars=scalars, __module__=__name__))
    return _defined[name]
