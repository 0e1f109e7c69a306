"""Optimizers by name."""

from collections.abc import Iterator, Mapping
from typing import Any

from ._optimizer import Optimizer
from ._parameters import Params
from ._saving.config import arguments, report_unused_settings


def _descendants(base: type[Optimizer]) -> Iterator[type[Optimizer]]:
    for subclass in base.__subclasses__():
        if subclass.__module__.startswith(f"{__package__}.") and subclass.__module__ != __name__:
            yield subclass
            yield from _descendants(subclass)


def classes() -> dict[str, type[Optimizer]]:
    return {cls.__name__: cls for cls in _descendants(Optimizer)}


_defined: dict[str, type[Optimizer]] = {}


def _plain(name: str) -> str:
    return name.strip().lower().replace("_", "").replace("-", "")


def register(cls: type[Optimizer]) -> None:
    """A user's class. It replaces an earlier one of theirs with that name."""
    cls.__module__ = __name__
    if _plain(cls.__name__) in map(_plain, classes()):
        raise ValueError(f"{cls.__name__} is the name of a built-in optimizer")
    _defined[cls.__name__] = cls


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
    settings = {name: value for name, value in settings.items() if name not in cls._fixed}
    optimizer: Optimizer = cls(groups, **settings | overrides)
    report_unused_settings(config, optimizer)
    return optimizer
