"""An optimizer's class and settings, without its state."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

from .._core import OptimizerCore
from .._parameters import Params, as_groups, normalized
from .._settings import Settings
from .config_input import ConfigGroup, read_config
from .encoding import Decoder, Encoder
from .snapshot import class_name, extras, json_only

_log = logging.getLogger("vkcompute")


def export(optimizer: OptimizerCore) -> dict[str, Any]:
    """A group lists only what it does not share with the defaults."""
    optimizer._refresh()
    encoder = Encoder(None)
    defaults = encoder.settings(optimizer._new_reader().checked(optimizer.defaults))
    groups = []
    for reader, group in optimizer._group_readers():
        settings = encoder.settings(reader.checked(group))
        groups.append(
            {
                "size": len(group["params"]),
                "names": list(group.get("param_names", ())),
                "settings": {name: v for name, v in settings.items() if v != defaults[name]},
                "extras": copy.deepcopy(json_only(extras(group, settings))),
            }
        )
    return {"optimizer": class_name(optimizer), "settings": defaults, "groups": groups}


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


def report_unused_settings(config: Mapping[str, Any], optimizer: OptimizerCore) -> None:
    """A group may have keys of the caller's own, but under `settings` one is likely a mistake."""
    for group in read_config(config)[1]:
        if unused := sorted(map(str, group.settings.keys() - optimizer.defaults.keys())):
            _log.warning(
                "The config's %s.settings has %s, which %s does not use. Keys of your own belong "
                "under 'extras'.",
                group.key,
                unused,
                class_name(optimizer),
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
