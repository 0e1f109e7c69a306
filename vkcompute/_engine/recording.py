"""A recording: a trace that is planned once, and then replayed on any storages of the same sizes.

It owns its constants, but neither its arguments nor its temporaries. A *placement* says where in
the workspace each temporary lies. A *binding* is the command buffers for one placement and one set
of arguments' addresses. The latest few are kept, so a loop whose gradients alternate between two
places has two bindings, and only submits.
"""

import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .._base.dtypes import HostArray
from .._base.interrupts import deliver
from .._base.tensor import UNALLOCATED, Storage, Tensor, dense
from .._kernels.copies import Copy
from .._kernels.op import Operand
from .._kernels.plan import Plan, Relocatable
from .._vulkan.command_buffers import Replay
from .._vulkan.commands import Command, CopyBuffer
from .._vulkan.logical_device import exclusive
from .._vulkan.pools import Allocation, split
from .._vulkan.transfers import as_bytes
from .trace import Trace, traced
from .vulkan import VulkanBackend
from .workspace import Bindings, Lifetime, Placement, Workspace

_MOST_BINDINGS = 8
_BLOCK_ONLY, _WHOLE_ADDRESS = -1 << 32, -1


class _Binding:
    """The commands for one placement of the temporaries, and one set of addresses."""

    def __init__(self, key: bytes, placement: Placement, memories: list[Any]) -> None:
        self.key, self.placement = key, placement
        self.memories = memories  # by slot, without the arguments, which it must not keep alive
        self.addresses: list[bytes] | None = None  # that its tables point at
        # Each with the numbers of its spans that are arguments, and where their addresses are.
        self.tables: list[tuple[Relocatable, HostArray, HostArray]] = []
        self.replay: Replay


class Recording:
    def __init__(
        self,
        backend: VulkanBackend,
        trace: Trace,
        workspace: Workspace,
        inputs: Sequence[int] = (),
        results: Sequence[int] = (),
        kept: Sequence[int] = (),
    ) -> None:
        """Its arguments are the trace's externals. The other three are slots of temporaries.

        `inputs` are copied in before each replay, and `results` are copied out after it. What is
        `kept` stays where it is, in the workspace.
        """
        self.device, self._backend, self._workspace = backend.device, backend, workspace
        self._arguments, self._results, self._kept = [*trace.externals], results, kept
        self._constants, self._feeds = trace.constants, [*trace.feeds.values()]
        self._inputs = [*inputs, *trace.feeds]
        self._bindings = Bindings(workspace)
        self._keys: deque[bytes] = deque(maxlen=2 * _MOST_BINDINGS)  # of the latest that were made
        self._placement: Placement | None = None  # the latest
        self._plan(trace)

    @exclusive
    def _plan(self, trace: Trace) -> None:
        sizes, end, absent = [*trace.sizes, 0], len(trace.calls), len(trace.sizes)
        uses = {slot: [-1, -1] for slot in self._inputs}
        self._calls: list[tuple[Plan, list[int]]] = []
        self._numbers: dict[int, Any] = {}  # Each takes a slot too.
        in_commands: set[int] = set()
        for time, (op, outputs, inputs) in enumerate(trace.calls):
            deliver()  # Compiling can take a while.
            plan, slots = self._backend.plan(op, outputs, inputs), []
            for x in (*outputs, *inputs):
                slots.append(
                    absent if x is None else x.slot if isinstance(x, Operand) else len(sizes)
                )
                if not isinstance(x, Operand | None):
                    self._numbers[len(sizes)] = x
                    sizes.append(0)
            slots += range(len(sizes), len(sizes) + len(plan.scratch))
            sizes += plan.scratch
            for own, slot in enumerate(slots):
                if slot in trace.temporaries or (slot >= len(trace.sizes) and sizes[slot]):
                    uses.setdefault(slot, [time, time])[1] = time
                elif own in plan.in_commands or own not in plan.in_tables:
                    in_commands.add(slot)
            self._calls.append((plan, slots))
        for slots_, last in ((self._results, end), (self._kept, end + 1)):
            for slot in slots_:
                uses.setdefault(slot, [end, end])[1] = last

        self._lifetimes: list[Lifetime] = []
        self._ranges: dict[int, slice] = {}  # A large temporary has one for each span.
        largest = self._backend.largest_binding
        for slot, (first, last) in uses.items():
            start = len(self._lifetimes)
            self._lifetimes += [Lifetime(n, first, last) for n in split(sizes[slot], largest)]
            self._ranges[slot] = slice(start, len(self._lifetimes))
        self._slot_count = len(sizes)
        spans = [(slot, i) for slot in self._arguments for i in range(-(-sizes[slot] // largest))]
        self._places = {span: place for place, span in enumerate(spans)}
        # What the commands depend on. A table can be pointed elsewhere within the same blocks.
        masks = [_WHOLE_ADDRESS if slot in in_commands else _BLOCK_ONLY for slot, _ in spans]
        self._address_masks = np.array(masks, np.int64)

    def values_to_feed(self, argument: object = None) -> list[Any]:
        return [supply(argument) for supply in self._feeds]

    def bind(self, storages: Iterable[Storage], addresses: list[bytes] | None = None) -> _Binding:
        """Call under the lock. After it, a replay on these storages needs no more memory.

        A caller that has listed their addresses already may pass them.
        """
        if addresses is None:
            storages = list(storages)
            addresses = [x.memory.addresses for x in storages if x.nbytes]
        recent: list[_Binding] = self._bindings.recent
        if recent and recent[0].addresses == addresses and recent[0].placement.is_free():
            return recent[0]
        flat = np.frombuffer(b"".join(addresses), "<i8")
        key = (flat & self._address_masks).tobytes()
        binding = next((b for b in recent if b.key == key and b.placement.is_free()), None)
        try:
            self._workspace.in_use = True
            if binding is None:
                # Unless addresses come round again, the new commands take the old ones' memory.
                if recent and key not in self._keys:
                    self._bindings.recent = recent = recent[1:]
                self._keys.append(key)
                binding = self._new_binding(key, storages)
            elif binding.addresses != addresses:
                binding.addresses = None
                for tables, numbers, places in binding.tables:
                    tables.move(numbers, flat[places])
        finally:
            self._workspace.in_use = False
        binding.addresses = addresses
        others = [b for b in recent if b is not binding and not b.placement.is_released()]
        self._bindings.recent = [binding, *others[: _MOST_BINDINGS - 1]]
        return binding

    def _new_binding(self, key: bytes, storages: Iterable[Storage]) -> _Binding:
        self.device.release_discarded()
        if self._placement is None or not self._placement.is_free():
            self._placement = self._workspace.place(self._lifetimes)
        placement = self._placement
        own = {slot: Allocation(placement.spans[ranges]) for slot, ranges in self._ranges.items()}
        own |= self._numbers | {slot: storage.memory for slot, storage in self._constants.items()}
        binding = _Binding(key, placement, [*map(own.get, range(self._slot_count))])
        memories, commands = binding.memories.copy(), list[Command]()
        for slot, storage in zip(self._arguments, storages, strict=True):
            memories[slot] = storage.memory
        for plan, slots in self._calls:
            operands = [memories[slot] for slot in slots]
            for emit in plan.emitters:
                made = emit(operands)
                commands += made
                if isinstance(made, Relocatable):
                    places = np.array(
                        [self._places.get((slots[s], i), -1) for s, i in made.spans], int
                    )
                    binding.tables.append((made, np.flatnonzero(places >= 0), places[places >= 0]))
        binding.replay = self._backend.queue.record(commands)
        return binding

    def submit(
        self,
        storages: Iterable[Storage],
        values: Sequence[Any],
        results: Sequence[Storage] = (),
        kept: Sequence[Storage] = (),
        hold: object = None,
        addresses: list[bytes] | None = None,
    ) -> None:
        """Call under the lock. `values` are for the inputs, and then those to feed.

        Results and kept storages get memory if they have none. `hold` outlives the work.
        """
        backend, binding = self._backend, self.bind(storages, addresses)
        pools, sequel = backend.pools, list[Command]()
        try:
            self._workspace.in_use = True
            for slot, result in zip(self._results, results, strict=True):
                if result.memory is UNALLOCATED:
                    (result.memory,) = pools.allocate(pools.arrays, [result.nbytes])
                sequel += map(CopyBuffer, binding.memories[slot].spans, result.memory.spans)
            for slot, value in zip(self._inputs, values, strict=True):
                self._fill(binding.memories[slot], value)
            backend.queue.replay(binding.replay, (self._staging, hold), sequel)
        finally:
            self._workspace.in_use = False
        for slot, storage in zip(self._kept, kept, strict=True):
            storage.memory = binding.placement.keep(self._ranges[slot], self.device.finalizers)

    replay = exclusive(submit)

    @cached_property
    def _staging(self) -> list[Allocation]:
        return [x.memory for x in self._constants.values() if x.nbytes and x.memory.is_staging]

    def _fill(self, memory: Allocation, value: Any) -> None:
        backend = self._backend
        if type(value) is list:
            backend.transfers.put(memory, array.array("f", value).tobytes())
        elif type(value) is not Tensor:
            backend.transfers.write(memory, as_bytes(np.ascontiguousarray(value)))
            backend.transfers.bytes_uploaded += value.nbytes
        elif value.size:
            target = Tensor(
                Storage(backend, value.nbytes, memory), dense(value.shape, value.layout.type)
            )
            backend.run_under_lock(Copy(), [target], [value])


def stand_in(tensor: Tensor) -> Tensor:
    """Like the tensor, on a storage that only names an argument of a recording."""
    storage = Storage(tensor.storage.backend, tensor.storage.nbytes, None)
    return Tensor(storage, tensor.layout, tensor.whole)


def record_function(
    backend: VulkanBackend,
    workspace: Workspace,
    function: Callable[[], object],
    arguments: Sequence[Storage],
) -> Recording:
    """Whatever the function uses beside these stand-ins lives as long as the recording."""
    trace = Trace(backend)
    for storage in arguments:
        trace.slot(storage)
    traced(trace, function)
    for storage in [*trace.externals.values()][len(arguments) :]:
        trace.own(storage)
    return Recording(backend, trace, workspace)
