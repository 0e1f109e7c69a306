"""An optimizer's class and settings, without its state. People also type such configs."""

import copy
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..._base.checks import count
from .._core import Core
from .._parameters import Params, as_groups, normalized
from .._settings import Settings
from .encoding import Decoder, Encoder
from .snapshot import extras, json_only

_log = logging.getLogger("vkcompute")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_GROUP_KEYS = ("size", "names", "settings", "extras")


class ConfigGroup(NamedTuple):
    key: str  # where it stands in the config, for messages
    size: int | None
    names: list[str | None]
    settings: Settings
    extras: Settings


def export(core: Core) -> dict[str, Any]:
    """A group lists only what it does not share with the defaults."""
    core.refresh()
    encoder = Encoder(None)
    defaults = encoder.settings(core.new_reader().checked(core.defaults))
    groups = []
    for group in core.parameters.groups:
        settings = encoder.settings(core.new_reader().checked(group))
        groups.append(
            {
                "size": len(group["params"]),
                "names": list(group.get("param_names", ())),
                "settings": {name: v for name, v in settings.items() if v != defaults[name]},
                "extras": copy.deepcopy(json_only(extras(group, settings))),
            }
        )
    return {"optimizer": core.algorithm.__name__, "settings": defaults, "groups": groups}


def arguments(config: Mapping[str, Any], params: Params) -> tuple[list[Settings], Settings]:
    """The groups and the keyword arguments that rebuild the optimizer over these parameters."""
    defaults, saved = read_config(config)
    groups = [normalized(group) for group in as_groups(params)]
    saved = saved or [ConfigGroup("", None, [], {}, {})] * len(groups)
    _check_names(saved, groups)
    if len(groups) == 1 < len(saved):
        groups = _regrouped(groups[0], saved)
    elif len(groups) != len(saved):
        raise ValueError(f"the config has {len(saved)} groups, and params has {len(groups)}")
    elif len(groups) > 1:
        saved = _in_order_of(groups, saved)
    decoder = Decoder()
    settings = _decoded(decoder, defaults, "settings")
    return [
        copy.deepcopy(data.extras)
        | _decoded(decoder, data.settings, f"{data.key}.settings")
        | group
        for data, group in zip(saved, groups, strict=True)
    ], settings


def report_unused_settings(config: Mapping[str, Any], core: Core) -> None:
    """A group may have keys of the caller's own, but under `settings` one is likely a mistake."""
    for group in read_config(config)[1]:
        if unused := sorted(map(str, group.settings.keys() - core.defaults.keys())):
            _log.warning(
                "The config's %s.settings has %s, which %s does not use. Keys of your own belong "
                "under 'extras'.",
                group.key,
                unused,
                core.algorithm.__name__,
            )


def _decoded(decoder: Decoder, data: Settings, key: str) -> Settings:
    settings: Settings = {}
    for name, value in data.items():
        try:
            settings |= decoder.settings({name: value}, {})
        except (TypeError, ValueError) as error:
            raise type(error)(f"the config's {key}.{name}: {error}") from error
    return settings


def _names_of(group: Settings) -> list[str | None]:
    return group.get("param_names") or [None] * len(group["params"])


def _check_names(saved: list[ConfigGroup], groups: list[Settings]) -> None:
    wanted = [(name, data) for data in saved for name in data.names if name is not None]
    known = {name for group in groups for name in _names_of(group) if name is not None}
    if not wanted or (len(saved) == 1 and not saved[0].settings):  # Names decide nothing.
        return
    if not known:
        if len(saved) > 1:
            _log.warning("The config names its parameters and params does not, so order decides.")
        return
    seen = set()
    for name, data in wanted:
        if name not in known:
            from difflib import get_close_matches  # Only an error pays for the import.

            guess = "".join(f"; did you mean {n!r}?" for n in get_close_matches(name, known, 1))
            raise ValueError(
                f"the config's {data.key}.names has {name!r}, and params does not{guess}"
            )
        if name in seen:
            raise ValueError(f"the config's {data.key}.names repeats {name!r}")
        seen.add(name)
    if len(groups) == len(saved) == 1 and None not in saved[0].names and known - seen:
        raise ValueError(f"no group of the config has {sorted(known - seen)} under 'names'")


def _in_order_of(groups: list[Settings], saved: list[ConfigGroup]) -> list[ConfigGroup]:
    """Each goes to the group that has its names. Those with no names take the rest, in order."""
    places = {name: i for i, group in enumerate(groups) for name in _names_of(group) if name}
    found: dict[int, ConfigGroup] = {}
    rest = []
    for data in saved:
        own = {places[name] for name in data.names if name in places}
        if len(own) > 1 or own & found.keys():
            raise ValueError(
                f"params groups the config's {data.key}.names, {data.names}, otherwise"
            )
        found |= dict.fromkeys(own, data)
        rest += [] if own else [data]
    others = iter(rest)
    return [found[i] if i in found else next(others) for i in range(len(groups))]


def _sizes(saved: list[ConfigGroup], total: int, unclaimed: list[str]) -> list[int]:
    """A group that gives neither names nor a size takes what the others leave."""
    sizes = [len(data.names) or data.size for data in saved]
    for data, size in zip(saved, sizes, strict=True):
        if data.size not in (None, size):
            raise ValueError(f"the config's {data.key} has the size {data.size}, and {size} names")
    unsized = [data.key for data, size in zip(saved, sizes, strict=True) if size is None]
    if len(unsized) > 1:
        raise ValueError(
            f"the config's {' and '.join(unsized)} need 'size' or 'names'; only one may lack both"
        )
    rest = total - sum(size or 0 for size in sizes)
    if rest < 0 or (rest and not unsized):
        left = f"; none names {unclaimed}" if unclaimed and all(d.names for d in saved) else ""
        raise ValueError(
            f"by 'size' and 'names' the config's groups hold {total - rest} parameters, not "
            f"{total}{left}"
        )
    return [rest if size is None else size for size in sizes]


def _regrouped(whole: Settings, saved: list[ConfigGroup]) -> list[Settings]:
    """By name where both sides have one. The other parameters fill the other places in order."""
    pairs = list(zip(_names_of(whole), whole["params"], strict=True))
    wanted = {name for data in saved for name in data.names if name is not None}
    by_name: dict[str | None, Any] = {name: (name, p) for name, p in pairs if name in wanted}
    others = [(name, p) for name, p in pairs if name not in wanted]
    if len(by_name) + len(others) != len(pairs):
        raise ValueError("two parameters have the same name")
    sizes = _sizes(saved, len(pairs), [name for name, _ in others if name is not None])
    rest, shared = iter(others), extras(whole, {})
    groups = []
    for data, size in zip(saved, sizes, strict=True):
        members = [by_name.get(name) or next(rest) for name in data.names or [None] * size]
        groups.append(shared | {"params": [p if n is None else (n, p) for n, p in members]})
    return groups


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
