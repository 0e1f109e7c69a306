"""What an optimizer needs when ZeroRedundancyOptimizer gives it only a shard."""

import inspect
import sys
import weakref
from math import isfinite
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .._base.dtypes import maths_dtype
from .._kernels.update.norms import combined, tensor_norm
from .._update.operands import gradient_operands
from ..optim import Optimizer
from ..optim._core import clipping_of
from ..optim._optimizer import core_of
from ..optim._saving.state_dict import COUNTS, OURS
from ..optim._settings import Settings
from ..optim._state import Entry

_LARGEST = float(np.finfo(np.float32).max)


def enclosing_shards() -> "OtherShards | None":
    """ZeroRedundancyOptimizer does not tell the optimizer that it makes that it has only a shard.

    Without knowing, each rank would clip and skip by itself. So this looks at who is calling.
    """
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    frame = zero and inspect.currentframe()
    while zero and frame:
        if isinstance(frame.f_locals.get("self"), zero):
            return OtherShards(frame.f_locals["self"])
        frame = frame.f_back
    return None


class OtherShards:
    """They join a step as one more parameter, whose gradient is their norm."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = weakref.proxy(wrapper)
        self._group = wrapper.process_group
        self._stand_in = Entry(np.zeros((1, 1), np.float32))
        self._stand_in.label = "the other shards"

    def take_over_loaded_groups(self, inner: Optimizer) -> None:
        """The wrapper loads a checkpoint by copying its groups over ours, and then at each step."""
        groups, timeline = inner.param_groups, core_of(inner).timeline
        if any(OURS in group for group in groups):
            # One process saved it, with settings as numbers.
            saved = [{**group, OURS: group.pop(OURS) | {"masks": {}}} for group in groups]
            snapshot = inner.state_dict()
            for own, loaded in zip(snapshot["param_groups"], saved, strict=True):
                own |= {
                    k: v for k, v in loaded.items() if k not in ("params", "param_names", COUNTS)
                }
            inner.load_state_dict(snapshot)
            self.note_counts(inner)
            for outer, group in zip(self._wrapper.param_groups, groups, strict=True):
                outer.pop(OURS, None)
                outer |= {k: v for k, v in group.items() if k not in ("params", "param_names")}
        elif COUNTS in groups[0]:
            vars(timeline).update(groups[0][COUNTS])

    def note_counts(self, inner: Optimizer) -> None:
        counts = {"steps_taken": inner.steps_taken, "skipped_steps": inner.skipped_steps}
        for group in inner.param_groups:
            group[COUNTS] = counts

    def joined(
        self, groups: list[Settings], entries: list[Entry], given: list[Any]
    ) -> tuple[list[Entry], list[Any]]:
        if not any(clipping_of(group).needs_norms for group in groups):
            return entries, given
        gradients = gradient_operands(given, [entry.label for entry in entries])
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
            if isfinite(others):  # It must stay so, or this rank alone would skip the step.
                others = min(others, _LARGEST)
            return [*entries, self._stand_in], [*given, np.full((1, 1), others, np.float32)]
