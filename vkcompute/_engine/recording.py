"""A recording: a trace that is planned once, and then replayed on any storages of the same sizes.

It owns neither its arguments nor its temporaries. A *placement* says where in the workspace each
temporary lies. A *binding* is the command buffers for one placement and one set of arguments'
addresses. The latest few are kept, so a loop whose gradients alternate between two places has two
bindings, and only submits.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from .._base.dtypes import HostArray
from .._base.tensor import Storage, Tensor, dense
from .._kernels.copies import Copy
from .._kernels.op import Number
from .._kernels.plan import Relocatable
from .._vulkan.command_buffers import Replay
from .._vulkan.commands import Command, CopyBuffer
from .._vulkan.logical_device import exclusive
from .._vulkan.pools import Allocation
from .._vulkan.transfers import as_bytes
from .schedule import Schedule
from .trace import Trace, traced
from .vulkan import VulkanBackend
from .workspace import Bindings, Placement, Workspace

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
        results: Sequence[int] = (),
        kept: Sequence[int] = (),
        varying: Collection[int] = (),
        constants: Collection[int] = (),
    ) -> None:
        """Its arguments are the trace's externals, but for the `constants`, which it keeps alive.

        `results` are temporaries that are copied out after each replay. Those that are `kept` stay
        where they are, in the workspace. The trace's numbers are part of the commands, but for
        those at the `varying` positions, which are fed.
        """
        self.device, self._backend, self._workspace = backend.device, backend, workspace
        self._arguments = [slot for slot in trace.externals if slot not in constants]
        self._constants = {slot: trace.externals[slot].memory for slot in constants}
        self._results, self._kept = results, kept
        self._bindings = Bindings(workspace)
        self._keys: deque[bytes] = deque(maxlen=2 * _MOST_BINDINGS)  # of the latest that were made
        self._placement: Placement | None = None  # the latest
        self._plan(trace, varying)
        # The feeds that anything reads, by their position. Scalars pass through the inbox.
        self._scalars, self._arrays = list[int](), list[int]()
        for i, slot in enumerate(self._fed):
            if slot in self._ranges:
                is_scalars = slot not in trace.feeds or callable(trace.feeds[slot])
                (self._scalars if is_scalars else self._arrays).append(i)

    @exclusive
    def _plan(self, trace: Trace, varying: Collection[int]) -> None:
        backend, slots = self._backend, (self._results, self._kept, varying)
        self._schedule = schedule = Schedule(trace, backend.plan, backend.largest_binding, *slots)
        self._fed, self._ranges = schedule.fed, schedule.ranges
        sizes, largest, in_commands = schedule.sizes, backend.largest_binding, schedule.in_commands
        spans = [(slot, i) for slot in self._arguments for i in range(-(-sizes[slot] // largest))]
        self._places = {span: place for place, span in enumerate(spans)}
        # What the commands depend on. A table can be pointed elsewhere within the same blocks.
        masks = [_WHOLE_ADDRESS if slot in in_commands else _BLOCK_ONLY for slot, _ in spans]
        self._address_masks = np.array(masks, np.int64)

    def numbers_to_feed(self, numbers: Sequence[Number]) -> list[Any]:
        """The values that follow those of the trace's feeds."""
        return [
            np.array(int(numbers[i]) % 2**32, np.uint32) if is_integer else [numbers[i]]
            for i, is_integer in self._schedule.fed_numbers
        ]

    def bind(self, storages: Iterable[Storage], addresses: list[bytes] | None = None) -> _Binding:
        """Call under the lock. After it, a replay on these storages needs no more memory.

        A caller that has listed their addresses already may pass them.
        """
        if addresses is None:
            storages = list(storages)
            addresses = [x.memory.addresses for x in storages if x.nbytes]
        recent: list[_Binding] = self._bindings.recent
        if recent and recent[0].addresses == addresses and recent[0].placement.is_free():
            recent[0].addresses = addresses  # `repeat` then knows this list without comparing it.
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
            self._placement = self._workspace.place(self._schedule.lifetimes)
        placement = self._placement
        temporaries: dict[int, Any] = {
            slot: Allocation(placement.spans[ranges]) for slot, ranges in self._ranges.items()
        }
        if self._scalars and placement.inbox is None:
            targets = [temporaries[self._fed[i]] for i in self._scalars]
            placement.inbox = self._backend.transfers.new_inbox(targets)
        known = temporaries | self._schedule.numbers | self._constants
        binding = _Binding(key, placement, [*map(known.get, range(len(self._schedule.sizes)))])
        memories, commands = binding.memories.copy(), list[Command]()
        for slot, storage in zip(self._arguments, storages, strict=True):
            memories[slot] = storage.memory
        for plan, slots in self._schedule.calls:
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
        """Call under the lock. `values` are for the feeds. `hold` outlives the work.

        The results and the kept storages get their memory here, unless it fails.
        """
        binding = self.bind(storages, addresses)
        self._send(binding, values, results, hold)
        for slot, storage in zip(self._kept, kept, strict=True):
            storage.memory = binding.placement.keep(self._ranges[slot], self.device.finalizers)

    replay = exclusive(submit)

    @exclusive
    def repeat(
        self,
        addresses: list[bytes],
        values: Sequence[Any],
        results: Sequence[Storage],
        hold: object,
    ) -> bool:
        """Submits the latest binding again if its addresses are these. Otherwise it declines.

        It overwrites whatever that binding has kept, so nothing may refer to that any more.
        """
        recent = self._bindings.recent
        if not recent or recent[0].placement.is_released():
            return False
        if recent[0].addresses is not addresses and recent[0].addresses != addresses:
            return False
        self._send(recent[0], values, results, hold)
        return True

    def _send(
        self, binding: _Binding, values: Sequence[Any], results: Sequence[Storage], hold: object
    ) -> None:
        pools, memories = self._backend.pools, []
        sequel: list[Command] = []
        try:
            self._workspace.in_use = True
            for slot, result in zip(self._results, results, strict=True):
                memories.append(pools.allocate_array(result.nbytes))
                sequel += map(CopyBuffer, binding.memories[slot].spans, memories[-1].spans)
            for i in self._arrays:
                self._fill(binding.memories[self._fed[i]], values[i])
            inbox = binding.placement.inbox
            scalars = map(values.__getitem__, self._scalars)
            prelude = None if inbox is None else self._backend.transfers.post(inbox, scalars)
            self._backend.queue.replay(binding.replay, (hold, inbox), prelude, sequel)
        finally:
            self._workspace.in_use = False
        for result, memory in zip(results, memories, strict=True):
            result.memory = memory

    def _fill(self, memory: Allocation, value: Any) -> None:
        backend = self._backend
        if type(value) is not Tensor:
            backend.transfers.write(memory, as_bytes(np.ascontiguousarray(value)))
            backend.transfers.bytes_uploaded += value.nbytes
        else:
            target = Tensor(
                Storage(backend, value.nbytes, memory), dense(value.shape, value.layout.type)
            )
            backend.run_under_lock(Copy(), [target], [value])


def stand_in(tensor: Tensor) -> Tensor:
    """Like the tensor, on a storage that only names an argument of a recording."""
    storage = Storage(tensor.storage.backend, tensor.storage.nbytes, None)
    return Tensor(storage, tensor.layout, tensor.whole)


def staging_among(storages: Iterable[Storage]) -> list[Allocation]:
    """The memory that has to outlive any work that uses it."""
    return [x.memory for x in storages if x.nbytes and x.memory.is_staging]


class RecordedFunction(Recording):
    """Whatever the function uses beside these stand-ins lives as long as the recording."""

    def __init__(
        self,
        backend: VulkanBackend,
        workspace: Workspace,
        function: Callable[[], object],
        arguments: Sequence[Storage],
    ) -> None:
        trace = Trace(backend)
        for storage in arguments:
            trace.slot(storage)
        traced(trace, function)
        trace.upload_constants()
        constants = dict([*trace.externals.items()][len(arguments) :])
        self.feeds, self.staging = [*trace.feeds.values()], staging_among(constants.values())
        super().__init__(backend, trace, workspace, constants=constants)
