"""Snapshots in the layout of torch.optim's state dicts.

What that layout has no place for goes under the key "vkcompute" of each group, which torch keeps.
"""

import copy
import logging
from collections.abc import Mapping
from typing import Any

from ..._base.checks import count, number, saved_array
from ..._base.slices import PART_ELEMENTS, blocks
from .._core import Core
from .._settings import Settings, plain, why_refused
from .._state import AVERAGE
from .snapshot import MASK, Document, Restoration, Source, as_checkpoint_error, take

OURS = "vkcompute"
# Under ZeroRedundancyOptimizer the groups are saved as they stand, so they carry the counts.
COUNTS = "vkcompute_counts"
# How torch's classes run a step, which has no bearing on its result.
TORCH_SWITCHES = ("foreach", "fused", "capturable", "differentiable")
_NOT_SETTINGS = {"params", "param_names", OURS, COUNTS, *TORCH_SWITCHES}
# torch names no class. These settings tell apart those whose others are the same.
_TELLTALES = ("amsgrad", "decoupled_weight_decay", "momentum_decay")
# These states mean nothing without the count that corrects their bias.
_BIASED = {"exp_avg_sq", "exp_inf"}
# What torch's classes assume where a saved group lacks a setting.
_IF_UNSAVED: dict[str, Settings] = {
    **{name: {"amsgrad": False} for name in ("Adam", "AdamW", "AffectAdam")},
    "SGD": {"nesterov": False},
    "RMSprop": {"momentum": 0.0, "centered": False},
    "Adagrad": {"initial_accumulator_value": 0.0},
}
_log = logging.getLogger("vkcompute")


def export(core: Core) -> dict[str, Any]:
    document, tensors = take(core)
    state, groups, index = {}, [], 0
    with core.timeline.peeking():
        current = core.current_settings()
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
                state[index] = core.algorithm.to_torch_state(own)
            index += 1
        members: dict[str, Any] = {"params": list(range(first, index))}
        if any(names := [parameter["name"] for parameter in saved["parameters"]]):
            members["param_names"] = names
        groups.append(numbers | copy.deepcopy(saved["extras"]) | members | {OURS: ours})
    return {"state": state, "param_groups": groups}


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def restore(core: Core, state_dict: Mapping[str, Any]) -> None:
    ours, given, left_out = False, state_dict, set[str]()
    with as_checkpoint_error("the state dict", lambda: "" if ours else _layout(given)):
        ours = any(OURS in group for group in state_dict["param_groups"])
        if not ours:
            state_dict, left_out = _translated(state_dict, core)
        restoration = Restoration(core, *_as_snapshot(state_dict, core))
    restoration.apply()
    if names := sorted(map(str, left_out)):
        _log.warning("The state dict's %s mean nothing here, and were left out.", names)


def _source(value: Any, name: str) -> Source:
    array = saved_array(name, value)
    return Source(array.shape, lambda: (array[i] for i in blocks(array.shape, PART_ELEMENTS)))


def _undo_numbers(settings: Settings, behind: Document, core: Core, index: int) -> None:
    """Put back each setting whose number is unedited. Otherwise `lr` is the rate as scaled."""
    current = core.parameters.groups[index : index + 1]
    scale = settings.get("lr_scale", current[0].get("lr_scale", 1.0) if current else 1.0)
    unedited = {
        name: noted["setting"]
        for name, noted in behind.items()
        if _plain(settings[name]) == _plain(noted["shown"])
    }
    if not core.applies_lr_scale:
        if scale != 1 and isinstance(unedited.get("lr"), int | float):
            del unedited["lr"]
    elif "lr" in settings and "lr" not in unedited and isinstance(scale, int | float) and scale:
        settings["lr"] = number("lr", settings["lr"]) / scale
    settings.update(unedited)


def _as_snapshot(state_dict: Mapping[str, Any], core: Core) -> tuple[Document, dict[str, Source]]:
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
            state = core.algorithm.from_torch_state(
                {field: x for field, x in state.items() if x is not None}
            )
            step = count("step", state.pop("step", 0))  # torch's SGD does not count.
            numbers = {
                field: state.pop(field) for field in core.algorithm.numbers if field in state
            }
            sources |= {f"{index}.{field}": _source(value, field) for field, value in state.items()}
            parameters.append(dict(name=name, step=step, numbers=numbers, tensors=list(state)))
            index, steps = index + 1, max(steps, step)
        given = {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
        known = {*core.defaults, *(() if ours else _TELLTALES)}
        settings = {key: given.pop(key) for key in list(given) if key in known}
        if ours or "state_dtype" not in group:  # Otherwise they are our own groups, as they stood.
            _undo_numbers(settings, ours.get("behind", {}), core, len(groups))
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


def _layout(state_dict: Any) -> str:
    """Its keys in words, which tell a reader what wrote it."""
    try:
        groups = {str(key) for group in state_dict["param_groups"] for key in group}
        states = [state for state in state_dict["state"].values() if isinstance(state, Mapping)]
    except (LookupError, TypeError, AttributeError):
        keys = list(state_dict) if isinstance(state_dict, Mapping) else None
        found = f"is of type {type(state_dict).__name__}" if keys is None else f"has {keys[:8]}"
        return f"A state dict has 'state' and a list 'param_groups', and this one {found}"
    names = sorted({str(key) for state in states for key in state})
    return f"Its writer keeps {sorted(groups)} in a group, and {names} for a parameter"


def _translated(state_dict: Mapping[str, Any], core: Core) -> tuple[Settings, set[str]]:
    """Another library's dict as torch would read it, and the keys that have no place here."""
    keys = {key for group in state_dict["param_groups"] for key in group["params"]}
    # Some keep values of the whole optimizer beside the parameters' states.
    left_out = {
        key
        for key, state in state_dict["state"].items()
        if isinstance(key, str) and key not in keys and not isinstance(state, Mapping)
    }
    states = {key: state for key, state in state_dict["state"].items() if key not in left_out}
    known = ("params", "param_names", *core.defaults)
    own = {state.name for state in core.algorithm.states}
    groups = []
    for saved in state_dict["param_groups"]:
        left_out |= {key for key in saved if why_refused(key, known)}
        group = {key: value for key, value in saved.items() if not why_refused(key, known)}
        group |= {key: _number(group[key]) for key in group.keys() & core.defaults.keys()}
        # torch's Adam is the only one of its kin to have `fused`, or else is older than `foreach`.
        if "amsgrad" not in core.defaults or "fused" in group or "foreach" not in group:
            group = _IF_UNSAVED.get(core.algorithm.__name__, {}) | group
        shared = _take_shared_numbers(group, core)
        for key in group["params"]:
            state = dict(states.get(key, {}))
            if own & state.keys():
                unknown = {n for n in state if str(n).partition(".")[0] not in own}
                unknown -= {"step", AVERAGE, MASK, *core.algorithm.numbers}
                left_out |= unknown
                state = shared | {name: v for name, v in state.items() if name not in unknown}
                if "step" not in state and _BIASED & state.keys():
                    raise ValueError(f"the state of parameter {key!r} has no 'step'")
            counts = {"step", *core.algorithm.numbers} & state.keys()
            states[key] = state | {name: _number(state[name]) for name in counts}
        groups.append(group)
    return {"state": states, "param_groups": groups}, left_out


def _number(value: Any) -> Any:
    """torch takes a tensor of one element for a number."""
    return value.item() if getattr(value, "shape", None) == (1,) else value


def _take_shared_numbers(group: Settings, core: Core) -> Settings:
    """Those that the writer keeps for the group, and we for each parameter.

    schedulefree calls its count `k`, and NVIDIA's apex `step`.
    """
    shared = {name: group.pop(name) for name in core.algorithm.numbers if name in group}
    if shared and "k" in group:
        group.pop("scheduled_lr", None)  # It would never be brought up to date.
        return shared | {"step": group.pop("k")}
    return shared | ({"step": group["step"]} if isinstance(group.get("step"), int) else {})
