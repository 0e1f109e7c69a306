"""Work that is kept for replays instead of queued, and the memory of its intermediate results."""

import weakref
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from functools import partial
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING

from .._backend import CapturedUpdate, Operands, Shape, Update
from .._dtypes import BYTE, DType
from .commands import Command
from .device import exclusive
from .pools import Storage, padded
from .recordings import Replay
from .transfers import copies
from .update import VulkanUpdate

if TYPE_CHECKING:
    from .backend import VulkanBackend

_SIZE = attrgetter("nbytes")


class VulkanCapture:
    def __init__(self, backend: "VulkanBackend") -> None:
        self.device = backend.device
        self._backend = backend
        self._commands: list[Command] = []
        self._replay: Replay | None = None
        self._used: set[object] = set()
        self._written: set[Storage] = set()
        self._loans: dict[Storage, weakref.ref[Storage]] = {}
        self._returned: deque[Storage] = deque()  # Finalizers may add to it at any moment.
        self._spare: list[Storage] = []  # by size

    def allocate(self, shape: Shape, dtype: DType) -> Storage:
        """A loan of one of the capture's own slabs, which the next tensor may have after it."""
        while self._returned:
            insort(self._spare, self._returned.popleft(), key=_SIZE)
        size = padded(prod(shape) * dtype.itemsize)
        index = bisect_left(self._spare, size, key=_SIZE)
        if index < len(self._spare) and self._spare[index].nbytes <= 2 * size:
            slab = self._spare.pop(index)
        else:
            pools = self._backend.pools
            (slab,) = pools.allocate(pools.arrays, [((size,), BYTE)])
        tensor = slab.alias(shape, dtype)
        self._loans[slab] = weakref.ref(tensor, partial(_give_back, self._returned, slab))
        return tensor

    def add(
        self, commands: Sequence[Command], used: Sequence[Storage], written: Sequence[Storage]
    ) -> None:
        self._commands += commands
        self._used.update(storage.owner for storage in used)
        self._written.update(storage.owner for storage in written)

    def add_update(self, update: Update, operands: Operands) -> CapturedUpdate:
        assert isinstance(update, VulkanUpdate)
        self.add(update.commands(), (), [m for column in operands for m in column if m is not None])
        self._used.add(update)
        return update

    def release(self, memories: Sequence[Storage], /) -> None:
        owners = {memory.owner for memory in memories}
        self._used -= owners
        self._written -= owners

    def uses(self, memory: Storage) -> bool:
        return memory.owner in self._used or self.writes_to(memory)

    def writes_to(self, memory: Storage) -> bool:
        return memory.owner in self._written

    @exclusive
    def replay(self, results: Sequence[tuple[Storage, Storage]], /) -> None:
        queue = self._backend.queue
        if self._replay is None:
            self._replay = queue.record(self._commands)
            # The tensors that are still lent keep their own slabs alive.
            self._loans, self._spare, self._returned = {}, [], deque()
        queue.replay(self._replay, self, [c for pair in results for c in copies(*pair)])


def _give_back(returned: deque[Storage], slab: Storage, _: object) -> None:
    returned.append(slab)
