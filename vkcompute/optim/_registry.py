"""Optimizers by name."""

from collections.abc import Iterator, Mapping
from typing import Any

from ._optimizer import Optimizer
from ._parameters import Params
from ._saving.config import arguments


def _descendants(base: type[Optimizer]) -> Iterator[type[Optimizer]]:
    for subclass in base.__subclasses__():
        if subclass.__module__.startswith(f"{__package__}."):
            yield subclass
            yield from _descendants(subclass)


def classes() -> dict[str, type[Optimizer]]:
    return {cls.__name__: cls for cls in _descendants(Optimizer)}


def _find(name: str) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"an optimizer's name is a string, not {name!r}")
    for known, cls in classes().items():
        if known.lower() == name.lower().replace("_", "").replace("-", ""):
            return cls
    raise ValueError(f"there is no optimizer {name!r}; there are {', '.join(sorted(classes()))}")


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
        raise ValueError(f"the config has the keys {sorted(unknown)}; put them under 'settings'")
    cls = _find(config["optimizer"])
    groups, settings = arguments(config, params)
    settings = {name: value for name, value in settings.items() if name not in cls._fixed}
    optimizer: Optimizer = cls(groups, **settings | overrides)
    return optimizer
