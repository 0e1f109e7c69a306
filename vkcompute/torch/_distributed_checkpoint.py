"""State dicts as torch.distributed.checkpoint needs them.

That tool loads into the state dict of the optimizer at hand, key by key. It refuses a key that the
checkpoint lacks, and silently skips one that the dict lacks. So for it our dict has exactly the
keys of torch's class, and all else travels in one value, as JSON text.
"""

import inspect
import json
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from .. import optim
from .._base.errors import CheckpointError
from ..optim._optimizer import core_of
from ..optim._saving.snapshot import MASK
from ..optim._saving.state_dict import OURS, TORCH_SWITCHES
from ..optim._settings import COMMON, Settings

_MARK = f"{OURS}:"
_UNCOUNTED = ("SGD", "Muon")  # torch keeps no step for these


def for_the_caller(snapshot: Settings, inner: optim.Optimizer) -> Settings:
    """The state dict, packed if that tool is asking. It does not say so, so this looks."""
    asking = flattening = False
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint."):
            asking = True
            options = frame.f_locals.get("info")
            flattening |= getattr(options, "flatten_optimizer_state_dict", False)
        frame = frame.f_back
    if asking:
        for group, live in zip(snapshot["param_groups"], inner.param_groups, strict=True):
            _pack(
                group,
                live["params"],
                snapshot["state"],
                core_of(inner).algorithm.__name__,
                flattening,
            )
    return snapshot


@cache
def _torchs_defaults(name: str) -> Settings:
    cls = getattr(torch.optim, name, None)
    return {} if cls is None else dict(cls([torch.zeros(1, 1)]).defaults)


def _pack(
    group: Settings, params: list[torch.Tensor], states: dict[int, Any], name: str, flattening: bool
) -> None:
    theirs, ours = _torchs_defaults(name), group.pop(OURS)
    for key, mask in ours["masks"].items():  # The tool follows a parameter's state by name.
        states.setdefault(key, {})[MASK] = mask
    ours["masks"] = {}
    own = [states.get(key, {}) for key in group["params"]]
    steps = [int(state.pop("step", 0)) for state in own] if name in _UNCOUNTED else []
    trained = [state for state, p in zip(own, params, strict=True) if p.requires_grad]
    # When it flattens, the tool reads back just the keys of `param_groups`, and needs them all.
    hidden = [] if flattening else [key for key in COMMON if key not in theirs]
    group |= {key: theirs[key] for key in TORCH_SWITCHES if key in theirs}
    # To torch's classes the text reads as True, which changes no result in these places.
    carrier = "seed" if flattening else "foreach" if "foreach" in theirs else OURS
    if carrier == OURS and "nesterov" in theirs and group["nesterov"]:
        carrier = "nesterov"
    keys = {key: group.pop(key) for key in (*hidden, carrier) if key in group} | {OURS: ours}
    counts = dict(Counter(key for state in trained for key in state))
    packed = {"keys": keys, "steps": steps, "states": counts, "frozen": len(own) - len(trained)}
    group[carrier] = _MARK + json.dumps(packed)


def _carrier(group: Mapping[str, Any]) -> str | None:
    return next((k for k, v in group.items() if isinstance(v, str) and v.startswith(_MARK)), None)


def unpacked(state_dict: Settings, inner: optim.Optimizer) -> Settings:
    """The state dict in our own layout, if it is packed."""
    saved = state_dict.get("param_groups")
    if not isinstance(saved, list) or not any(
        isinstance(g, Mapping) and _carrier(g) for g in saved
    ):
        return state_dict
    states = {key: _flat(state) for key, state in state_dict.get("state", {}).items()}
    groups = [dict(group) for group in saved]
    for group, live in zip(groups, inner.param_groups, strict=False):
        if carrier := _carrier(group):
            packed = json.loads(group.pop(carrier).removeprefix(_MARK))
            own = [states.setdefault(key, {}) for key in group["params"]]
            frozen = sum(not p.requires_grad for p in live["params"]) - packed["frozen"]
            _refuse_losses(packed["states"], own, max(0, frozen))
            group |= packed["keys"]
            for state, step in zip(own, packed["steps"], strict=False):
                if state or not group["momentum"]:  # One that has lost its buffer starts afresh.
                    state["step"] = step
    return {"state": states, "param_groups": groups}


def _flat(state: Mapping[str, Any]) -> dict[str, Any]:
    """When it has flattened, the tool gives "exp_avg.int8" back as a dict within a dict."""
    flat: dict[str, Any] = {}
    for name, value in state.items():
        nested = isinstance(value, Mapping)
        flat |= {f"{name}.{part}": v for part, v in value.items()} if nested else {name: value}
    return flat


def _refuse_losses(saved: Mapping[str, int], states: list[dict[str, Any]], frozen: int) -> None:
    """The tool gives no state to parameters that were frozen since, which is no loss."""
    found = Counter(name for state in states for name in state)
    if lost := sorted(name for name, count in saved.items() if found[name] + frozen < count):
        raise CheckpointError(
            f"the checkpoint has the states {lost}, but torch.distributed.checkpoint loads only "
            "those that this optimizer has. Give it the saved one's options and masks first, and "
            "use get_state_dict() and set_state_dict(); masks rule out flatten_optimizer_state_dict"
        )
