"""A rule over many tensors as one recording. Only its scalars change from step to step."""

import struct
from array import array
from collections.abc import Sequence
from functools import partial
from math import inf, nan
from typing import TYPE_CHECKING

from .._backend import GRADIENTS, Guards, NormReader, Operands, Row, Rule, Treatment
from .._dtypes import FLOAT32
from .commands import Command, Copy, Put
from .device import exclusive
from .mirrors import Mirrors
from .passes import NORM_WORDS, Passes
from .queue import insist
from .recordings import Replay

if TYPE_CHECKING:
    from .backend import VulkanBackend

_INFINITE = 0x7F800000


class _NormReadout:
    """The recording leaves the norm here, where reading it takes no further submit."""

    def __init__(self, backend: "VulkanBackend") -> None:
        self.device = backend.device
        self._queue = backend.queue
        (self._storage,) = backend.pools.allocate(backend.pools.mirrors, [((NORM_WORDS,), FLOAT32)])
        self.span = self._storage.spans[0]
        self.submission = 0

    @exclusive
    def read(self) -> float:
        self._queue.wait(self.submission)
        self.span.block.invalidate(self.span.offset, self.span.size)
        value, unit, largest = struct.unpack_from("=ffI", self.span.bytes().data)
        return float(value * unit if largest < _INFINITE else inf if largest == _INFINITE else nan)


class VulkanUpdate:
    def __init__(
        self,
        backend: "VulkanBackend",
        rule: Rule,
        operands: Operands,
        treatments: Sequence[Treatment],
        guards: Guards,
    ) -> None:
        self.device = backend.device
        self._queue = backend.queue
        self._submission = 0
        self._mirrors = Mirrors(backend, operands)
        operands = self._mirrors.in_place_of_arrays(operands)

        self._cleared_on_host = [
            tensor
            for column, tensor in self._mirrors.places
            if column == GRADIENTS and treatments[tensor].clear_gradient
        ]
        treatments = list(treatments)
        for tensor in self._cleared_on_host:
            treatments[tensor] = Treatment(treatments[tensor].row)

        self._passes = passes = Passes(backend, rule, operands, treatments, guards)
        self._readout = _NormReadout(backend) if guards.need_norms else None
        commands: list[Command] = []
        if self._readout is not None:
            commands += passes.measure(operands, treatments)
            commands.append(Copy(passes.norms, self._readout.span))
        commands += passes.update(operands, treatments)
        self._replay = Replay(backend.queue.recorder, commands)

    @exclusive
    def run(self, operands: Operands, rows: Sequence[Row]) -> NormReader | None:
        queue, mirrors, readout = self._queue, self._mirrors, self._readout
        if mirrors.places:
            # A wait for the result cannot be interrupted, so it must not include earlier work.
            queue.wait(queue.submitted if mirrors.results else self._submission)
            mirrors.load(operands)
        scalars = array("f", [value for row in rows for part in row for value in part]).tobytes()
        parts = self._passes.rows.parts(Put.LARGEST)
        queue.add([Put(span, scalars[start : start + span.size]) for start, span in parts])
        queue.replay(self._replay, hold=(mirrors, readout))
        self._submission = queue.submitted
        for tensor in self._cleared_on_host:
            operands[GRADIENTS][tensor][...] = 0
        if mirrors.results:
            insist(partial(queue.wait, self._submission))
            insist(partial(mirrors.store, operands))
        if readout is None:
            return None
        readout.submission = self._submission
        return readout.read
