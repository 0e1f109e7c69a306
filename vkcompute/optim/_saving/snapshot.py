"""An optimizer's whole state as a JSON document and named tensors; docs/checkpoints.md has both.

Files and state dicts are two spellings of this.
"""

import json
from typing import Any

from ..._array.array import Array
from ...learning._packed import Packed, stored_arrays
from .._core import OptimizerCore
from .._settings import Settings
from .encoding import Encoder

Document = dict[str, Any]
MASK = "mask"


def class_name(optimizer: OptimizerCore) -> str:
    """A user's subclass is saved as the class that it extends."""
    for cls in type(optimizer).__mro__:
        if cls.__module__.startswith("vkcompute.") or "_rule" in vars(cls):
            break
    return cls.__name__


def extras(group: Settings, settings: Settings) -> Settings:
    return {k: v for k, v in group.items() if k not in (*settings, "params", "param_names")}


def json_only(items: Settings) -> Settings:
    """The items that JSON brings back unchanged."""

    def survives(item: Settings) -> bool:
        try:
            return bool(json.loads(json.dumps(item, allow_nan=False)) == item)
        except (TypeError, ValueError):
            return False

    return {key: value for key, value in items.items() if survives({key: value})}


def take(optimizer: OptimizerCore) -> tuple[Document, dict[str, Array]]:
    entries, timeline = optimizer._entries(), optimizer._timeline
    encoder = Encoder(timeline)
    groups: list[Document] = []
    for reader, group in optimizer._group_readers():
        settings = encoder.settings(reader.checked(group))
        groups.append({"settings": settings, "extras": extras(group, settings), "parameters": []})
    tensors: dict[str, Array] = {}
    for index, entry in enumerate(entries):
        state = entry.visible_state() | ({} if entry.mask is None else {MASK: entry.mask})
        arrays = {
            name + suffix: array
            for name, value in state.items()
            if isinstance(value, Array | Packed)
            for suffix, array in stored_arrays(value).items()
        }
        tensors |= {f"{index}.{name}": array for name, array in arrays.items()}
        step, _, numbers = entry.clock.progress
        groups[entry.group]["parameters"].append(
            {"name": entry.name, "step": step, "numbers": dict(numbers), "tensors": list(arrays)}
        )
    counts = {"steps_taken": timeline.steps_taken, "skipped_steps": timeline.skipped_steps}
    settings = {
        "defaults": encoder.settings(optimizer._new_reader().checked(optimizer.defaults)),
        "groups": groups,
    }
    return {"optimizer": class_name(optimizer), **counts, **settings}, tensors
