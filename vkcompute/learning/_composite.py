"""Updates whose direction depends on a whole tensor, built from elementwise updates and `ops`.

The norms are measured first. Then, a tensor at a time, one elementwise update treats the gradient,
the rule computes a direction from it, and another update moves the weights along that. So every
option is served by the same code as elsewhere, and the scratch memory is that of one tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._array import Array
from .._backend import (
    AVERAGES,
    GRADIENTS,
    MASKS,
    STATES,
    WEIGHTS,
    Capture,
    CapturedUpdate,
    Guards,
    Leader,
    Memory,
    NormReader,
    Operands,
    Row,
    Rule,
    Shared,
    Treatment,
    Update,
    one_tensor,
)
from .._compute import Compute
from .._dtypes import FLOAT32, shader_dtype
from .._interrupts import held_firmly
from .._tape import Tape, local, setting
from ..ops import where
from ..ops._launch import as_row_major, zeros
from ._directions import Composite
from ._rules import SGD, plain_sgd, toward_gradient

_Derive = Callable[[Sequence[Row]], Sequence[Row]]


class _Work:
    """Does a step's work with these rows or, on a tape, records it to be fed with any."""

    def __init__(self, update: "CompositeUpdate", operands: Operands, rows: Sequence[Row]) -> None:
        self.update, self.operands, self._rows = update, operands, rows
        self._table = update.table
        self._feeds: list[tuple[CapturedUpdate, _Derive]] = []
        self.leader: Update | None = None
        self._read_norm: NormReader | None = None
        if update.guards.need_norms:
            treatments = [Treatment(treatment.row) for treatment in update.treatments]
            self.leader = self.apply(
                None, operands[:AVERAGES], treatments, update.guards, None, _without_scalars
            )
        for tensor, weights in enumerate(operands[WEIGHTS]):
            if weights.size:
                WholeTensor(self, tensor).move()
        del self.operands, self.update  # It must keep neither alive.

    def apply(
        self,
        rule: Rule | None,
        operands: Operands,
        treatments: Sequence[Treatment],
        guards: Guards,
        leader: Leader | None,
        derive: _Derive,
    ) -> Update:
        with setting(tape=None):
            update = self.update.compute._backend.prepare(
                rule, operands, treatments, guards, leader
            )
        if local.tape is not None:
            self._feeds.append((local.tape.capture.add_update(update, operands), derive))
        elif (read_norm := update.run(operands, derive(self._rows))) and rule is None:
            self._read_norm = read_norm
        return update

    def feed(self, rows: Sequence[Row], /) -> None:
        self._table.write([scalars for _, scalars in rows])
        for update, derive in self._feeds:
            update.feed(derive(rows))

    def norm_reader(self) -> NormReader | None:
        return self._feeds[0][0].norm_reader() if self._feeds else self._read_norm


def _without_scalars(rows: Sequence[Row]) -> list[Row]:
    return [(around, ()) for around, _ in rows]


class WholeTensor:
    """What a composite rule may use of one tensor. `numbers` are its scalars, on the device."""

    def __init__(self, work: _Work, index: int) -> None:
        update = work.update
        self._work, self._index, self._treatment = work, index, update.treatments[index]
        self._compute, self._memories = update.compute, [column[index] for column in work.operands]
        self.shape = self._memories[WEIGHTS].shape
        self.structure = update.structures[index]
        row, scalars = update.table[self._treatment.row], update.rule.scalars
        self.numbers = scalars(*(row[i] for i in range(len(scalars._fields))))

    def mask(self) -> Array | None:
        mask = self._memories[MASKS]
        return None if mask is None else Array(self._compute, mask)

    def weights(self) -> Array:
        """With zeros for those that are frozen."""
        weights, mask = self._readable(self._memories[WEIGHTS]), self.mask()
        return weights if mask is None else where(mask, weights, 0.0)

    def gradient(self) -> Array:
        """Unscaled, masked and clipped."""
        return self.through(SGD, lambda _: plain_sgd(-1), states=0)

    def through(self, rule: Rule, scalars: Callable[[Any], Any], states: int) -> Array:
        """What a rule makes of the gradient, of the first few states, and of weights of 0."""
        result, count = zeros(self._compute, self.shape), len(self._work.update.rule.states)
        unused = [None] * (len(rule.states) - states)
        own, scales = (self._memories[at : at + states] for at in (STATES, STATES + count))
        gradient, mask = self._memories[:WEIGHTS]
        scales += unused if scales else []
        operands = one_tensor(gradient, result._memory, *own, *unused, *scales, mask=mask)

        def row(around: Shared, numbers: Any) -> Row:
            return around._replace(l2=0.0, shrink=1.0), scalars(numbers)

        self._apply(rule, operands, self._treatment, self._work.update.guards, row)
        return result

    def blended(
        self, state: int, target: Array, rate: Callable[[Any], float], masked: bool = False
    ) -> Array:
        """Moves a float32 state part of the way to the target, and returns it."""
        memory, mask = self._memories[STATES + state], self._memories[MASKS] if masked else None

        def row(around: Shared, numbers: Any) -> Row:
            return toward_gradient(rate(numbers))

        operands = one_tensor(target._memory, memory, None, mask=mask)
        self._apply(SGD, operands, Treatment(0), self._skips(), row)
        return self._readable(memory)

    def move(self) -> None:
        direction = as_row_major(self._work.update.rule.direction(self), FLOAT32)

        def row(around: Shared, numbers: Any) -> Row:
            kept = ("shrink", "average_rate", "start_average", "step")
            return Shared(**{k: getattr(around, k) for k in kept}), plain_sgd(numbers.lr)

        mask, weights, average = self._memories[MASKS:STATES]
        operands = one_tensor(direction._memory, weights, None, mask=mask, average=average)
        self._apply(
            SGD, operands, self._treatment._replace(clear_gradient=False), self._skips(), row
        )

    def _readable(self, memory: Memory) -> Array:
        """The caller's own arrays may have any strides, and weights any type."""
        if isinstance(memory, np.ndarray):
            memory = np.asarray(memory, FLOAT32, order="C")
        return Array(self._compute, memory)

    def _skips(self) -> Guards:
        return Guards(skip_nonfinite=self._work.update.guards.skip_nonfinite)

    def _apply(
        self,
        rule: Rule,
        operands: Operands,
        treatment: Treatment,
        guards: Guards,
        row: Callable[[Shared, Any], Row],
    ) -> None:
        work, index = self._work, self._treatment.row
        leader = None if work.leader is None else Leader(work.leader, self._index)
        treatments = [treatment._replace(row=0)]
        work.apply(rule, operands, treatments, guards, leader, lambda rows: [row(*rows[index])])


class CompositeUpdate:
    """On Vulkan its work is recorded once, and host arrays get whole stand-ins on the device."""

    def __init__(
        self,
        compute: Compute,
        rule: Composite,
        operands: Operands,
        treatments: Sequence[Treatment],
        guards: Guards,
        structures: Sequence[tuple[Any, ...]],
    ) -> None:
        self.compute, self.rule, self.structures = compute, rule, structures
        self.treatments, self.guards = treatments, guards
        rows, backend = 1 + max(treatment.row for treatment in treatments), compute._backend
        self.table = zeros(compute, (rows, len(rule.scalars._fields)))
        self._stand_ins = {
            (column, tensor): backend.empty(memory.shape, shader_dtype(memory.dtype))
            for column, memories in enumerate(operands)
            for tensor, memory in enumerate(memories)
            if memory is not None and not backend.owns(memory)
        }
        self._replay: tuple[Capture, CapturedUpdate] | None = None

    def record(self, operands: Operands) -> CapturedUpdate:
        """Adds its work to this thread's tape."""
        return _Work(self, operands, ())

    def run(self, operands: Operands, rows: Sequence[Row]) -> NormReader | None:
        backend = self.compute._backend
        if self._replay is None:
            if (capture := backend.begin_capture()) is None:
                self.table.write([scalars for _, scalars in rows])
                with held_firmly:
                    return _Work(self, operands, rows).norm_reader()
            on_device = [
                [self._stand_ins.get((column, tensor), m) for tensor, m in enumerate(memories)]
                for column, memories in enumerate(operands)
            ]
            with setting(tape=Tape(backend, capture)):
                self._replay = capture, self.record(on_device)
            capture.release(
                [m for m in (*operands[GRADIENTS], *operands[WEIGHTS]) if backend.owns(m)]
            )
        capture, work = self._replay
        with np.errstate(over="ignore"):
            for (column, tensor), stand_in in self._stand_ins.items():
                backend.write(stand_in, operands[column][tensor])
        work.feed(rows)
        capture.replay(())
        read_norm = work.norm_reader()
        with held_firmly:
            for (column, tensor), stand_in in self._stand_ins.items():
                if column != GRADIENTS:
                    operands[column][tensor][...] = backend.read(stand_in).reshape(stand_in.shape)
                elif self.treatments[tensor].clear_gradient:
                    operands[column][tensor][...] = 0
        return read_norm
