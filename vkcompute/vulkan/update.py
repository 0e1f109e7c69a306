"""A rule over many tensors as one recording. Only its scalars change from step to step."""

import struct
from array import array
from collections.abc import Sequence
from functools import partial
from math import inf, nan
from typing import TYPE_CHECKING, cast

import numpy as np

from .._backend import GRADIENTS, Guards, Leader, NormReader, Operands, Row, Rule, Treatment
from .._dtypes import FLOAT32
from .commands import Command, Copy, Put
from .device import exclusive
from .mirrors import Mirror, plan_waves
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


class _Stage:
    """One submit: the mirrors to fill before it, its commands, and the mirrors to empty after."""

    def __init__(self, slot: int, inputs: list[Mirror], replay: Replay, results: list[Mirror]):
        self.slot, self.inputs, self.replay, self.results = slot, inputs, replay, results
        self.bytes_up = sum(mirror.nbytes for mirror in inputs)
        self.bytes_down = sum(mirror.nbytes for mirror in results)


class VulkanUpdate:
    def __init__(
        self,
        backend: "VulkanBackend",
        rule: Rule | None,
        operands: Operands,
        treatments: Sequence[Treatment],
        guards: Guards,
        leader: Leader | None = None,
    ) -> None:
        self.device = backend.device
        self._queue, self._transfers = backend.queue, backend.transfers
        waves, self._slots = plan_waves(backend, operands)
        self._last_submissions = [0] * len(self._slots)
        self._cleared_on_host = [
            tensor
            for tensor, gradient in enumerate(operands[GRADIENTS])
            if treatments[tensor].clear_gradient and isinstance(gradient, np.ndarray)
        ]
        self._passes = passes = Passes(backend, rule, operands, treatments, guards)
        self._row_parts = list(passes.rows.parts(Put.LARGEST))
        self._readout = _NormReadout(backend) if guards.need_norms and leader is None else None
        if leader is not None:
            passes.follow(cast(VulkanUpdate, leader.update)._passes, leader.first)
        record = backend.queue.record

        # With several waves, all the gradients have to pass through once before any update.
        self._measuring: list[_Stage] = []
        before: list[Command] = []
        if self._readout is not None:
            sums, finish = passes.measure(waves)
            if len(waves) == 1:
                before += sums[0]
            else:
                for wave, commands in zip(waves, sums, strict=True):
                    self._measuring.append(_Stage(wave.slot, wave.gradients, record(commands), []))
            before += [*finish, Copy(passes.norms, self._readout.span)]
        self._updating = []
        for wave in waves:
            replay, before = record([*before, *passes.update(wave)]), []
            self._updating.append(_Stage(wave.slot, wave.mirrors, replay, wave.results))
        self._has_results = any(stage.results for stage in self._updating)

    def run_under_lock(self, operands: Operands, rows: Sequence[Row]) -> NormReader | None:
        if self._has_results:
            # A wait for the results cannot be interrupted, so it must not include earlier work.
            self._queue.wait(self._queue.submitted)
        self._feed(rows)
        for stage in self._measuring:
            self._launch(stage, operands)
        self._launch(self._updating[0], operands)
        if self._slots:
            self._finish_waves(operands)
        return self.norm_reader()

    def _feed(self, rows: Sequence[Row]) -> None:
        scalars = array("f", [value for row in rows for part in row for value in part]).tobytes()
        self._queue.add(
            [Put(span, scalars[start : start + span.size]) for start, span in self._row_parts]
        )

    run = exclusive(run_under_lock)
    feed = exclusive(_feed)

    def norm_reader(self) -> NormReader | None:
        if self._readout is None:
            return None
        self._readout.submission = self._queue.submitted
        return self._readout.read

    def commands(self) -> list[Command]:
        """All its work, if no operand is on the host."""
        (stage,) = self._updating
        return list(stage.replay.commands)

    def _finish_waves(self, operands: Operands) -> None:
        stages, slots = self._updating, len(self._slots)
        for index in range(1, len(stages) + slots):
            if index >= slots:
                insist(partial(self._collect, stages[index - slots], operands))
            if index < len(stages):
                insist(partial(self._launch, stages[index], operands))
        for tensor in self._cleared_on_host:
            operands[GRADIENTS][tensor][...] = 0

    def _launch(self, stage: _Stage, operands: Operands) -> None:
        if stage.inputs:
            self._queue.wait(self._last_submissions[stage.slot])
            with np.errstate(all="ignore"):
                for mirror in stage.inputs:
                    mirror.load(operands)
            block, offset, size = self._slots[stage.slot].spans[0]
            block.flush(offset, size)
            self._transfers.bytes_uploaded += stage.bytes_up
        self._queue.replay(stage.replay, hold=(self._slots, self._readout))
        if stage.inputs:
            self._last_submissions[stage.slot] = self._queue.submitted

    def _collect(self, stage: _Stage, operands: Operands) -> None:
        if stage.results:
            self._queue.wait(self._last_submissions[stage.slot])
            block, offset, size = self._slots[stage.slot].spans[0]
            block.invalidate(offset, size)
            for mirror in stage.results:
                mirror.store(operands)
            self._transfers.bytes_downloaded += stage.bytes_down
