"""State dicts that other libraries wrote, brought to the layout of today's torch."""

import logging
from collections.abc import Mapping
from typing import Any

from .._core import OptimizerCore
from .._options import is_refused
from .._settings import Settings
from .._state import AVERAGE
from .snapshot import MASK

_log = logging.getLogger("vkcompute")
# These states mean nothing without the count that corrects their bias.
_BIASED = {"exp_avg_sq", "exp_inf"}


def layout(state_dict: Any) -> str:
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


def translated(
    state_dict: Mapping[str, Any], optimizer: OptimizerCore
) -> tuple[Settings, set[str]]:
    """The dict as torch's class would read it, and the keys that have no place here."""
    keys = {key for group in state_dict["param_groups"] for key in group["params"]}
    # Some keep values of the whole optimizer beside the parameters' states.
    left_out = {
        key
        for key, state in state_dict["state"].items()
        if isinstance(key, str) and key not in keys and not isinstance(state, Mapping)
    }
    states = {key: state for key, state in state_dict["state"].items() if key not in left_out}
    known = ("params", "param_names", *optimizer.defaults)
    own = {name for name, _ in optimizer._states}
    groups = []
    for saved in state_dict["param_groups"]:
        left_out |= {key for key in saved if is_refused(key, known)}
        group = {key: value for key, value in saved.items() if not is_refused(key, known)}
        group |= {key: _number(group[key]) for key in group.keys() & optimizer.defaults.keys()}
        # torch's Adam is the only one of its kin to have `fused`, or else is older than `foreach`.
        if "amsgrad" not in optimizer.defaults or "fused" in group or "foreach" not in group:
            group = optimizer._if_unsaved | group
        shared = _take_shared_numbers(group, optimizer)
        for key in group["params"]:
            state = dict(states.get(key, {}))
            if own & state.keys():
                unknown = {n for n in state if str(n).partition(".")[0] not in own}
                unknown -= {"step", AVERAGE, MASK, *optimizer._numbers}
                left_out |= unknown
                state = shared | {name: v for name, v in state.items() if name not in unknown}
                if "step" not in state and _BIASED & state.keys():
                    raise ValueError(f"the state of parameter {key!r} has no 'step'")
            counts = {"step", *optimizer._numbers} & state.keys()
            states[key] = state | {name: _number(state[name]) for name in counts}
        groups.append(group)
    return {"state": states, "param_groups": groups}, left_out


def report(left_out: set[str]) -> None:
    if left_out:
        _log.warning(
            "The state dict's %s mean nothing here, and were left out.", sorted(map(str, left_out))
        )


def _number(value: Any) -> Any:
    """torch takes a tensor of one element for a number."""
    return value.item() if getattr(value, "shape", None) == (1,) else value


def _take_shared_numbers(group: Settings, optimizer: OptimizerCore) -> Settings:
    """Those that the writer keeps for the group, and we for each parameter.

    schedulefree calls its count `k`, and NVIDIA's apex `step`.
    """
    shared = {name: group.pop(name) for name in optimizer._numbers if name in group}
    if shared and "k" in group:
        group.pop("scheduled_lr", None)  # It would never be brought up to date.
        return shared | {"step": group.pop("k")}
    return shared | ({"step": group["step"]} if isinstance(group.get("step"), int) else {})
