"""An optimizer's class and settings, without its state."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._parameters import Params, as_groups, normalized
from .._settings import Settings
from .encoding import Decoder, Encoder
from .snapshot import class_name, extras, json_only

if TYPE_CHECKING:
    from .._optimizer import Optimizer


def export(optimizer: Optimizer) -> dict[str, Any]:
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
    decoder = Decoder()
    settings = decoder.settings(config.get("settings", {}), {})
    groups = [normalized(group) for group in as_groups(params)]
    saved = config.get("groups") or [{}] * len(groups)
    if unknown := {key for data in saved for key in data} - {"size", "names", "settings", "extras"}:
        raise ValueError(f"a group of the config has {sorted(unknown)}; put them under 'settings'")
    if len(groups) == 1 < len(saved):
        groups = _regrouped(groups[0], saved)
    if len(groups) != len(saved):
        raise ValueError(f"the config has {len(saved)} groups, and params has {len(groups)}")
    by_names = {frozenset(data.get("names", ())): data for data in saved}
    given = [frozenset(group.get("param_names", ())) for group in groups]
    if len(by_names) == len(saved) and by_names.keys() == set(given):
        saved = [by_names[names] for names in given]
    return [
        copy.deepcopy(data.get("extras", {}))
        | decoder.settings(data.get("settings", {}), {})
        | group
        for data, group in zip(saved, groups, strict=True)
    ], settings


def _regrouped(whole: Settings, saved: list[Mapping[str, Any]]) -> list[Settings]:
    """By name where both sides have the same names, else in order."""
    sizes, params = [data.get("size", 0) for data in saved], whole["params"]
    if sum(sizes) != len(params):
        raise ValueError(f"the config's groups hold {sum(sizes)} parameters, not {len(params)}")
    pairs = list(zip(whole.get("param_names", [None] * len(params)), params, strict=True))
    wanted, by_name = [name for data in saved for name in data.get("names", ())], dict(pairs)
    if len(by_name) == len(pairs) == len(wanted) and by_name.keys() == set(wanted):
        pairs = [(name, by_name[name]) for name in wanted]
    items = iter(p if name is None else (name, p) for name, p in pairs)
    rest = extras(whole, {})
    return [rest | {"params": [next(items) for _ in range(size)]} for size in sizes]
