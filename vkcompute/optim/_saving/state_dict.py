"""Snapshots in the layout of torch.optim's state dicts.

What that layout has no place for goes under the key "vkcompute" of each group, which torch keeps.
"""

import copy
from collections.abc import Mapping
from typing import Any

from ..._base.checks import count, number, saved_array
from ..._base.slices import PART_ELEMENTS, blocks
from .._core import OptimizerCore
from .._settings import Settings, plain
from . import foreign
from .restoration import Restoration, as_checkpoint_error
from .snapshot import MASK, Document, take
from .sources import Source

OURS = "vkcompute"
# Under ZeroRedundancyOptimizer the groups are saved as they stand, so they carry the counts.
COUNTS = "vkcompute_counts"
# How torch's classes run a step, which has no bearing on its result.
TORCH_SWITCHES = ("foreach", "fused", "capturable", "differentiable")
_NOT_SETTINGS = {"params", "param_names", OURS, COUNTS, *TORCH_SWITCHES}
# torch names no class. These settings tell apart those whose others are the same.
_TELLTALES = ("amsgrad", "decoupled_weight_decay", "momentum_decay")


def export(optimizer: OptimizerCore) -> dict[str, Any]:
    document, tensors = take(optimizer)
    state, groups, index = {}, [], 0
    with optimizer._timeline.peeking():
        current = optimizer._current_settings()
    for saved, numbers in zip(document["groups"], current, strict=True):
        numbers = plain(numbers)
        ours = {key: value for key, value in document.items() if key != "groups"}
        # torch needs numbers. The setting behind one is noted with it, to tell if it is edited.
        ours["behind"] = {
            name: {"shown": numbers[name], "setting": setting}
            for name, setting in saved["settings"].items()
            if _plain(setting) != _plain(numbers[name])
        }
        ours["masks"], first = {}, index
        for parameter in saved["parameters"]:
            arrays = {name: tensors[f"{index}.{name}"].numpy() for name in parameter["tensors"]}
            if MASK in arrays:
                ours["masks"][index] = arrays.pop(MASK)
            if parameter["step"] or arrays:
                own = {"step": parameter["step"], **parameter["numbers"], **arrays}
                state[index] = optimizer._shown(own)
            index += 1
        members: dict[str, Any] = {"params": list(range(first, index))}
        if any(names := [parameter["name"] for parameter in saved["parameters"]]):
            members["param_names"] = names
        groups.append(numbers | copy.deepcopy(saved["extras"]) | members | {OURS: ours})
    return {"state": state, "param_groups": groups}


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def restore(optimizer: OptimizerCore, state_dict: Mapping[str, Any]) -> None:
    ours, given, left_out = False, state_dict, set[str]()
    with as_checkpoint_error("the state dict", lambda: "" if ours else foreign.layout(given)):
        ours = any(OURS in group for group in state_dict["param_groups"])
        if not ours:
            state_dict, left_out = foreign.translated(state_dict, optimizer)
        restoration = Restoration(optimizer, *_as_snapshot(state_dict, optimizer))
    restoration.apply()
    foreign.report(left_out)


def _source(value: Any, name: str) -> Source:
    array = saved_array(name, value)
    return Source(array.shape, lambda: (array[i] for i in blocks(array.shape, PART_ELEMENTS)))


def _undo_numbers(settings: Settings, behind: Document, current: list[Settings]) -> None:
    """Put back each setting whose number is unedited. Otherwise `lr` is the rate as scaled."""
    scale = settings.get("lr_scale", current[0].get("lr_scale", 1.0) if current else 1.0)
    unedited = {
        name: noted["setting"]
        for name, noted in behind.items()
        if _plain(settings[name]) == _plain(noted["shown"])
    }
    if "lr" in settings and "lr" not in unedited and isinstance(scale, int | float) and scale:
        settings["lr"] = number("lr", settings["lr"]) / scale
    settings.update(unedited)


def _as_snapshot(
    state_dict: Mapping[str, Any], optimizer: OptimizerCore
) -> tuple[Document, dict[str, Source]]:
    index = steps = 0
    groups: list[Document] = []
    sources: dict[str, Source] = {}
    ours: Document = {}
    counts: Document = {}
    states = dict(state_dict["state"])
    for group in state_dict["param_groups"]:
        ours = group.get(OURS, {})
        parameters = []
        names = group.get("param_names") or [None] * len(group["params"])
        if set(names) == set(group["params"]):  # torch.distributed.checkpoint reorders only these.
            names = group["params"]
        # That tool also puts names in the place of the indices, and makes strings of the masks'.
        masks = {int(key): mask for key, mask in ours.get("masks", {}).items()}
        for key, name in zip(group["params"], names, strict=True):
            state = {MASK: masks.get(key if isinstance(key, int) else index), **states.pop(key, {})}
            state = optimizer._stored({field: x for field, x in state.items() if x is not None})
            step = count("step", state.pop("step", 0))  # torch's SGD does not count.
            numbers = {field: state.pop(field) for field in optimizer._numbers if field in state}
            sources |= {f"{index}.{field}": _source(value, field) for field, value in state.items()}
            parameters.append(dict(name=name, step=step, numbers=numbers, tensors=list(state)))
            index, steps = index + 1, max(steps, step)
        given = {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
        known = {*optimizer.defaults, *(() if ours else _TELLTALES)}
        settings = {key: given.pop(key) for key in list(given) if key in known}
        if ours or "state_dtype" not in group:  # Otherwise they are our own groups, as they stood.
            current = optimizer.param_groups[len(groups) : len(groups) + 1]
            _undo_numbers(settings, ours.get("behind", {}), current)
        if COUNTS in group:
            counts = dict(group[COUNTS])
        groups.append(dict(settings=settings, extras=copy.deepcopy(given), parameters=parameters))
    if states:
        raise ValueError(f"it has state for {list(states)}, which no group lists")
    known_counts = counts or ours
    counts = {"steps_taken": max(steps, known_counts.get("steps_taken", 0))}
    counts["skipped_steps"] = known_counts.get("skipped_steps", 0)
    return {
        "optimizer": ours.get("optimizer"),
        **counts,
        "defaults": ours.get("defaults", {}),
        "groups": groups,
    }, sources
