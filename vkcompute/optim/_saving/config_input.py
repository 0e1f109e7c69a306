"""Brings a config, as people type it and parsers deliver it, to the form of `get_config`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..._base.checks import count
from .._settings import Settings

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_GROUP_KEYS = ("size", "names", "settings", "extras")


class ConfigGroup(NamedTuple):
    key: str  # where it stands in the config, for messages
    size: int | None
    names: list[str | None]
    settings: Settings
    extras: Settings


def read_config(config: Mapping[str, Any]) -> tuple[Settings, list[ConfigGroup]]:
    """Its settings and its groups. A section that is left empty counts as absent."""
    groups = _plain(config.get("groups")) or []
    if not _is_list(groups):
        raise TypeError(f"the config's groups must be a list, not {groups!r}")
    settings = _settings(config.get("settings"), "settings")
    return settings, [_group(group, f"groups[{i}]") for i, group in enumerate(groups)]


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _section(value: Any, key: str) -> Settings:
    if _plain(value) in (None, "", []):
        return {}
    if not isinstance(value, Mapping):
        raise TypeError(f"the config's {key} must map names to values, and is {value!r}")
    return dict(value)


def _settings(value: Any, key: str) -> Settings:
    # A device's name may be a number in a string.
    return {k: v if k == "device" else _typed(v) for k, v in _section(value, key).items()}


def _group(value: Any, key: str) -> ConfigGroup:
    data = _section(value, key)
    if unknown := sorted(map(str, data.keys() - _GROUP_KEYS)):
        raise ValueError(
            f"the config's {key} has {unknown}; put them under 'settings'. A group has only "
            f"{list(_GROUP_KEYS)}"
        )
    size, given = _plain(data.get("size")), data.get("names")
    names: Any = given if _is_list(given) else [] if given in (None, "") else [given]
    if not all(isinstance(name, str | int | None) for name in names):
        raise TypeError(f"the config's {key}.names must be a list of names, not {names!r}")
    return ConfigGroup(
        key,
        None if size in (None, "") else count(f"the config's {key}.size", size),
        [None if name is None else str(name) for name in names],
        _settings(data.get("settings"), f"{key}.settings"),
        _section(data.get("extras"), f"{key}.extras"),
    )


def _plain(value: Any) -> Any:
    """The number or constant that a string spells. YAML 1.1 leaves 1e-3 and None as strings."""
    if isinstance(value, str):
        for convert in (int, float):
            with suppress(ValueError):
                return convert(value)
        return _WORDS.get(value.strip().lower(), value)
    return value


def _typed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("()", "[]"):
        return [_plain(item) for item in value.strip()[1:-1].split(",")]  # such as (0.9, 0.999)
    if _is_list(value) and not isinstance(value, range):
        return [_typed(item) for item in value]
    return _plain(value)
