"""A trace: the operations of a function, as data, with its storages replaced by numbered slots."""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from .._base.dtypes import UINT8
from .._base.errors import Error
from .._base.tensor import NO_VALUES, UNALLOCATED, Layout, Storage, Tensor, dense
from .._kernels.copies import Copy
from .._kernels.op import Number, Op

_Result = TypeVar("_Result")
# Gives the values of a fed tensor before each run. It takes that run's argument.
Supply = Callable[[Any], Any]
# An operation with its type, since NamedTuples of two types may be equal, its number of outputs,
# and its operands. Each is a slot with a layout, a position in the trace's numbers, or None.
Call = tuple[type, Op, int, list[Any]]

OTHER_DEVICE = (
    "a captured function cannot use arrays or optimizers of another device; make layers, and move "
    "them with .to(), outside it"
)


class Trace:
    """A slot is a temporary, which the traced work creates, or an external, which existed before.

    Two traces that do the same work have equal `sizes` and `calls`, whatever their values.
    """

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.calls: list[Call] = []
        self.numbers: list[Number] = []
        self.sizes: list[int] = []  # in bytes, by slot
        self.slots: dict[int, int] = {}  # by a storage's serial number
        self.externals: dict[int, Storage] = {}
        self.temporaries: dict[int, weakref.ref[Storage]] = {}
        # What some temporaries start with: a NumPy array, a Tensor to copy, or a Supply.
        self.feeds: dict[int, Any] = {}
        self.written: set[int] = set()
        self.origins: dict[int, tuple[int, Layout]] = {}  # of the slots that are copies of integers

    def slot(self, storage: Storage, may_be_new: bool = True) -> int:
        slot = self.slots.get(storage.serial_number)
        if slot is None:
            if storage.backend is not self.backend:
                raise ValueError(OTHER_DEVICE)
            is_new = storage.memory is UNALLOCATED
            if is_new and storage.nbytes and not may_be_new:
                raise Error(NO_VALUES)
            # In this order it stays sound wherever a Ctrl-C comes.
            self.sizes.append(storage.nbytes)
            slot = self.slots[storage.serial_number] = len(self.sizes) - 1
            if is_new:
                self.temporaries[slot] = weakref.ref(storage)
            else:
                self.externals[slot] = storage
        return slot

    def feed(self, tensor: Tensor, source: Any) -> Tensor:
        self.feeds[self.slot(tensor.storage)] = source
        return tensor

    def add(self, op: Op, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        operands: list[Any] = []
        for x in (*outputs, *inputs):
            if type(x) is Tensor:
                is_output = len(operands) < len(outputs)
                slot = self.slots.get(x.storage.serial_number)
                if slot is None:
                    slot = self.slot(x.storage, is_output)
                if is_output:
                    self.written.add(slot)
                operands.append((slot, x.layout))
            elif x is None:
                operands.append(None)
            else:
                operands.append(len(self.numbers))
                self.numbers.append(x)
        self.calls.append((type(op), op, len(outputs), operands))

    def writes(self, storage: Storage) -> bool:
        return self.slots.get(storage.serial_number) in self.written

    def survivors(self) -> dict[int, Storage]:
        """The temporaries that something still refers to."""
        return {
            slot: storage
            for slot, reference in self.temporaries.items()
            if (storage := reference()) is not None and storage.nbytes
        }

    def calls_needed_for(self, slots: Iterable[int]) -> list[Call]:
        """Those on which these slots, or any external, depend.

        A temporary whose last use is to be copied is instead made in the place of its copy.
        """
        needed, calls, moves = {*slots, *self.externals}, [], self._whole_copies()
        renamed: dict[int, int] = {}
        for time, (kind, op, output_count, operands) in reversed([*enumerate(self.calls)]):
            if not any(x is not None and x[0] in needed for x in operands[:output_count]):
                continue
            if time in moves and (source := operands[1][0]) not in needed:
                renamed[source] = renamed.get(operands[0][0], operands[0][0])
            else:
                moved = [
                    (renamed.get(x[0], x[0]), x[1]) if type(x) is tuple else x for x in operands
                ]
                calls.append((kind, op, output_count, moved))
            needed.update(x[0] for x in operands if type(x) is tuple)
        return calls[::-1]

    def _whole_copies(self) -> set[int]:
        """The positions of the calls that copy all the bytes of a temporary to a new one."""
        found, used = set(), {*self.externals, *self.feeds}
        for time, (kind, _, _, operands) in enumerate(self.calls):
            if kind is Copy:
                (target, _), (source, _) = operands
                is_new = target not in used and source not in self.feeds
                lengths = [x.contiguous and x.size * x.type.itemsize for _, x in operands]
                if is_new and len({*lengths, self.sizes[target], self.sizes[source]}) == 1:
                    found.add(time)
            used.update(x[0] for x in operands if type(x) is tuple)
        return found

    def upload_constants(self, but: Iterable[int] = ()) -> None:
        """Turns the host arrays that it only reads into externals, for a trace that will last."""
        for slot in sorted(self.feeds.keys() - self.written - {*but}):
            if type(self.feeds[slot]) is np.ndarray:
                self.externals[slot] = self.backend.upload(self.feeds.pop(slot)).storage
                del self.temporaries[slot]

    def drop_effects(self) -> None:
        """From now on it writes to copies of its externals, which stay as they are."""
        for slot in sorted(self.written & self.externals.keys()):
            storage = self.externals.pop(slot)
            self.feeds[slot] = Tensor(storage, dense((storage.nbytes,), UINT8))


def values_of(feeds: Iterable[Any], argument: object = None) -> list[Any]:
    return [source(argument) if callable(source) else source for source in feeds]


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
