"""What an optimizer needs when it is one rank among several."""

import inspect
import os
import sys
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .._backend import DeviceInfo
from .._devices import devices, preference
from .._dtypes import maths_dtype
from ..cpu.norms import combined, tensor_norm
from ..learning._operands import gradient_memories
from ..optim._settings import Settings
from ..optim._state import Entry

_NEED_THE_NORM = ("max_grad_norm", "max_tensor_grad_norm", "skip_nonfinite")


def device_of_this_rank() -> DeviceInfo | None:
    """Under torchrun, the ranks of a machine take its best kind of device in turn."""
    rank = os.environ.get("LOCAL_RANK", "")
    if not rank.isdigit() or os.environ.get("VKCOMPUTE_DEVICE") or not (found := devices()):
        return None
    best = [info for info in found if info.kind == min(found, key=preference).kind]
    return best[int(rank) % len(best)] if len(best) > 1 else None


def enclosing_shards() -> "OtherShards | None":
    """ZeroRedundancyOptimizer does not tell the optimizer that it makes that it has only a shard.

    Without knowing, each rank would clip and skip by itself. So this looks at who is calling.
    """
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    frame = zero and inspect.currentframe()
    while zero and frame:
        if isinstance(frame.f_locals.get("self"), zero):
            return OtherShards(frame.f_locals["self"].process_group)
        frame = frame.f_back
    return None


class OtherShards:
    """They join a step as one more parameter, whose gradient is their norm."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._stand_in = Entry(np.zeros((1, 1), np.float32))
        self._stand_in.label = "the other shards"

    def joined(
        self, groups: list[Settings], entries: list[Entry], given: list[Any]
    ) -> tuple[list[Entry], list[Any]]:
        if not any(group[name] for group in groups for name in _NEED_THE_NORM):
            return entries, given
        gradients = gradient_memories(given, [entry.label for entry in entries])
        with np.errstate(all="ignore"):
            own = [
                tensor_norm(
                    gradient,
                    None if entry.mask is None else entry.mask.numpy(),
                    1 / (groups[entry.group]["grad_scale"] or 1),
                    maths_dtype(gradient.dtype),
                )
                for entry, gradient in zip(entries, gradients, strict=True)
            ]
            norms = torch.zeros(dist.get_world_size(self._group), dtype=torch.float64)
            rank = dist.get_rank(self._group)
            norms[rank] = combined(own)
            dist.all_reduce(norms, group=self._group)
            norms[rank] = 0
            others = combined(norms.tolist()) * (groups[0]["grad_scale"] or 1)
            return [*entries, self._stand_in], [*given, np.full((1, 1), others, np.float32)]
