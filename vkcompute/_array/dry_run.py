"""Finds the memory of a training step by tracing it, with no weights and no work."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from .._base.interrupts import held
from .._engine.dry import DryBackend, DryVulkanBackend
from .._engine.schedule import Schedule
from .._engine.trace import Trace, traced
from .._engine.workspace import plan_memory, slab_capacity, slab_sizes
from .._vulkan.allocator import ARRAY_BLOCK
from .arithmetic import add_into
from .array import Array
from .backward import EarlyGradients
from .compute import compute_on
from .modes import Capture, in_mode, no_grad

if TYPE_CHECKING:
    from .._vulkan.description import Description


def _step(loss_of: Callable[[], Array], minimizes: bool) -> None:
    if not minimizes:
        return loss_of().backward()
    backward = EarlyGradients(loss_of())
    with no_grad():
        for parameter in backward.accumulate():
            add_into(parameter.data, parameter.grad)  # in the place of the optimizer
            parameter.grad = None
    return None


class DryRun:
    """Stands for the described Vulkan device, or else for the CPU. Make the model on `compute`."""

    def __init__(self, description: "Description | None") -> None:
        self.backend = DryBackend() if description is None else DryVulkanBackend(description)
        self.compute = compute_on(self.backend)

    def trace(self, loss_of: Callable[[], Array], minimizes: bool = False) -> Trace:
        """Of the forward and the backward pass, as a captured function would have it."""
        trace = Trace(self.backend)
        step = partial(_step, loss_of, minimizes)
        with held:
            traced(trace, partial(in_mode, step, capture=Capture(trace, is_static=False)))
        return trace

    def working_bytes(self, loss_of: Callable[[], Array], minimizes: bool = False) -> int:
        """What a captured step takes beside the arrays that there are.

        If it `minimizes`, each gradient is freed as soon as it is complete.
        """
        if isinstance(backend := self.backend, DryVulkanBackend):
            largest = backend.largest_binding
            lifetimes = Schedule(self.trace(loss_of, minimizes), backend.plan, largest).lifetimes
            capacity = slab_capacity(lifetimes, min(ARRAY_BLOCK, largest), largest)
            return sum(slab_sizes(lifetimes, plan_memory(lifetimes, [], 0, capacity)).values())
        backend.reset_peak()
        before = backend.stats().bytes_allocated
        _step(loss_of, minimizes)
        return backend.stats().peak_bytes - before
