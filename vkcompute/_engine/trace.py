"""A trace: the operations of a function, as data, with its storages replaced by numbered slots."""

import threading
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from .._base.dtypes import HostArray
from .._base.errors import Error
from .._base.tensor import NO_VALUES, UNALLOCATED, Storage, Tensor, Unallocated
from .._kernels.op import Op, Operand

_Result = TypeVar("_Result")
# Gives the values of a fed tensor before each run. It takes that run's argument.
Supply = Callable[[Any], Any]


class Traced(Unallocated):
    """The memory of a storage that so far exists only in a trace."""

    def __init__(self, trace: "Trace", slot: int) -> None:
        self.trace, self.slot = trace, slot


class Call(NamedTuple):
    """Each operand is an Operand, a number or None."""

    op: Op
    outputs: list[Any]
    inputs: list[Any]


class Trace:
    """A slot is a temporary, which the traced work creates, or else it existed before."""

    def __init__(self, backend: object) -> None:
        self.backend = backend
        self.calls: list[Call] = []
        self.sizes: list[int] = []  # in bytes, by slot
        self.temporaries: dict[int, weakref.ref[Storage]] = {}
        self.externals: dict[int, Storage] = {}
        self.constants: dict[int, Storage] = {}  # that belong to the recording
        self.checksums: dict[int, int] | None = None  # of the constants, if they are wanted
        self.feeds: dict[int, Supply] = {}  # temporaries that the host fills before each run
        self.written: set[int] = set()
        self._slots: dict[int, int] = {}  # by the id of an external or a constant

    def find(self, storage: Storage) -> int | None:
        memory = storage.memory
        if type(memory) is Traced and memory.trace is self:
            return memory.slot
        return self._slots.get(id(storage))

    def is_temporary(self, storage: Storage) -> bool:
        return self.find(storage) in self.temporaries or storage.memory is UNALLOCATED

    def slot(self, storage: Storage) -> int:
        """Its slot, which is a new one on its first use."""
        slot = self.find(storage)
        if slot is None:
            if storage.backend is not self.backend:
                raise ValueError(OTHER_DEVICE)
            slot = len(self.sizes)
            self.sizes.append(storage.nbytes)
            if storage.memory is UNALLOCATED:
                storage.memory, self.temporaries[slot] = Traced(self, slot), weakref.ref(storage)
            else:
                self._slots[id(storage)], self.externals[slot] = slot, storage
        return slot

    def own(self, storage: Storage, values: HostArray | None = None) -> None:
        """Makes it a constant, which lives as long as the recording."""
        slot = self.slot(storage)
        self.constants[slot] = self.externals.pop(slot, storage)
        if self.checksums is not None and values is not None:
            self.checksums[slot] = zlib.crc32(values.tobytes())

    def add(self, op: Op, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        for x in inputs:
            if type(x) is Tensor and x.storage.memory is UNALLOCATED and x.storage.nbytes:
                raise Error(NO_VALUES)
        named = [
            [Operand(self.slot(x.storage), x.layout) if type(x) is Tensor else x for x in operands]
            for operands in (outputs, inputs)
        ]
        self.written.update(x.slot for x in named[0] if x is not None)
        self.calls.append(Call(op, *named))

    def survivors(self) -> dict[int, Storage]:
        """The temporaries that something still refers to."""
        alive = {slot: reference() for slot, reference in self.temporaries.items()}
        return {slot: storage for slot, storage in alive.items() if storage is not None}

    def close(self) -> None:
        for storage in self.survivors().values():
            storage.memory, storage.origin = UNALLOCATED, None


OTHER_DEVICE = "a captured function cannot use arrays or optimizers of another device"


class _Local(threading.local):
    trace: Trace | None = None


local = _Local()


def traced(trace: Trace | None, function: Callable[[], _Result]) -> _Result:
    """Calls the function, whose operations go to this trace or, with None, run at once."""
    before = local.trace
    try:
        local.trace = trace
        return function()
    finally:
        local.trace = before
