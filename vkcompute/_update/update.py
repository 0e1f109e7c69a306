"""A rule, prepared for tensors of given layouts: the norms, if it needs them, and then the update.

On the CPU its operations run at once, and inside a captured function they join the trace. Otherwise
they are recorded once. The modules for that are imported on first use, to keep the import short.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from .._array.modes import in_mode, mode, refuse_reading
from .._base.dtypes import FLOAT32, DType, maths_dtype, shader_type
from .._base.interrupts import held_firmly
from .._base.tensor import Shape, Tensor, dense, empty
from .._engine.backend import Backend
from .._engine.trace import local, values_of
from .._kernels.update.ops import NORM_WIDTH, ApplyRule, FinishNorms, SumSquares, norm_from
from .._kernels.update.rule import (
    GRADIENTS,
    MASKS,
    SCALED_BLOCK,
    STATES,
    WEIGHTS,
    Clipping,
    Columns,
    Hyperparameters,
    Rule,
    TensorFlags,
)
from .composite import Composite, RowsOf, Stages, hyperparameter_table

if TYPE_CHECKING:
    from .._engine.streaming import Pass, Place, Stream, Wave

AnyRule = Rule | Composite
Rows = Sequence[Hyperparameters]
NO_CLIPPING = Clipping()


def check_fit(rule: AnyRule, shape: Shape, label: str) -> None:
    if isinstance(rule, Composite) and rule.only_matrices and len(shape) != 2:
        raise ValueError(
            f"Muon takes only matrices, and {label} has shape {shape}; give it to AdamW"
        )


def state_layout(rule: AnyRule, weights: Any) -> tuple[Sequence[Shape | None], DType]:
    """Each state's shape, None for one that such weights lack, and their type at full precision."""
    alike = [weights.shape] * len(rule.states)
    if isinstance(rule, Rule):
        return alike, maths_dtype(weights.dtype)
    return rule.state_shapes(weights.shape) if rule.state_shapes else alike, FLOAT32.dtype


def _read_norm(backend: Backend, norm: Tensor) -> float:
    if local.trace is not None and local.trace.writes(norm.storage):
        refuse_reading("whether this step was skipped")
    return norm_from(backend.download(norm).tolist())


class Update:
    """A rule, prepared for the layouts of the operands that it first runs on, under one autocast.

    `structures` has each tensor's settings of a composite rule. An update keeps no operand alive
    or, with `keeps_state`, all but the gradients and weights.
    """

    def __init__(
        self,
        backend: Backend,
        workspace: Any,
        rule: AnyRule,
        flags: Sequence[TensorFlags],
        clipping: Clipping = NO_CLIPPING,
        structures: Sequence[tuple[Any, ...]] = (),
        keeps_state: bool = False,
    ) -> None:
        self._backend: Any = backend
        self._workspace, self._rule, self._flags, self.clipping = workspace, rule, flags, clipping
        self._structures, self._keeps_state, self._autocast = structures, keeps_state, mode.autocast
        self._row_count = 1 + max(tensor.row for tensor in flags)
        self._ops: tuple[SumSquares | None, ApplyRule | None] | None = None
        self._stage_ops: dict[object, Any] = {}
        self._recording: Any = None
        self._import_candidates: list[Place] | None = None
        self._streamed: tuple[Stream, list[Pass]] | None = None
        # Waits for the latest run, and gives the norm of its gradients: NaN or inf if any is.
        self.read_norm: Callable[[], float] | None = None
        if clipping.needs_norms:
            form = (NORM_WIDTH,), backend.scalar_type
            (self._norm,) = backend.allocate([form], for_reading=True)
            self.read_norm = partial(_read_norm, backend, self._norm)

    def prepare(self, columns: Columns) -> tuple[SumSquares | None, ApplyRule | None]:
        """On the CPU this compiles, so it is best done before a step begins."""
        if self._ops is None:
            rule, flags, clipping = self._rule, self._flags, self.clipping
            self._ops = (
                SumSquares(self._backend, flags, columns) if clipping.needs_norms else None,
                ApplyRule(rule, flags, clipping, range(len(flags)), columns)
                if isinstance(rule, Rule)
                else None,
            )
        return self._ops

    def run(self, columns: Columns, rows: Rows, addresses: list[bytes] | None = None) -> None:
        """One step. `addresses` are those of the gradients and weights, if they are at hand."""
        if (capture := mode.capture) is not None and capture.trace is not None:
            self.launch(columns, lambda _: rows)
            capture.hyperparameters.append(rows)
        elif self._workspace is None:
            self._run_on_cpu(columns, rows)
        elif addresses or np.ndarray not in map(type, chain(*columns)):
            self._replay(columns, rows, addresses)
        elif isinstance(self._rule, Rule):
            self._stream(columns, rows)
        else:
            self._run_on_copies(columns, rows)

    def repeat(self, addresses: list[bytes], rows: Rows) -> bool:
        """As `run`, if the operands lie where the last ones did. Otherwise it returns False."""
        if (recording := self._recording) is None:
            return False
        values = []
        for supply in recording.feeds:
            values.append(supply(rows) if callable(supply) else supply)
        return recording.repeat(addresses, values, (), recording.staging)  # type: ignore[no-any-return]

    def launch(self, columns: Columns, rows_of: RowsOf) -> None:
        """Now, or into this thread's trace. On Vulkan, all the operands are on the device."""
        backend, (sum_squares, apply_rule) = self._backend, self.prepare(columns)
        table, norms = self._table(rows_of), None
        if sum_squares is not None:
            partials = empty(backend, sum_squares.shape, backend.scalar_type)
            backend.launch(sum_squares, *sum_squares.operands(table, partials, columns))
            norms = self._finish_norms(sum_squares.counts, partials)
        if apply_rule is not None:
            backend.launch(apply_rule, *apply_rule.operands(table, norms, columns))
            return
        shared = backend, self._flags, self.clipping, self._structures, table, norms, rows_of
        launch = cast(Composite, self._rule).launch
        in_mode(partial(launch, Stages(*shared, self._stage_ops), columns), autocast=self._autocast)

    def _table(self, rows_of: RowsOf = list) -> Tensor:
        """By default, the rows are the argument of the recording's replay."""
        return hyperparameter_table(self._backend, self._rule.scalars, self._row_count, rows_of)

    def _finish_norms(
        self, counts: Sequence[int], partials: Tensor, norms: Tensor | None = None
    ) -> Tensor:
        """A copy of the total norm goes where `read_norm` needs no further submit."""
        backend, finish = self._backend, FinishNorms(counts, self.clipping)
        norms = norms or empty(backend, finish.shape, backend.scalar_type)
        backend.launch(finish, [norms], [partials])
        backend.copy(norms.at(self._norm.layout), self._norm)
        return norms

    def _run_on_cpu(self, columns: Columns, rows: Rows) -> None:
        """As `launch`, without making tensors, which would double the time of a small step."""
        sum_squares, apply_rule = self.prepare(columns)
        if apply_rule is None:
            return self.launch(columns, lambda _: rows)
        table, norms = np.array([common + scalars for common, scalars in rows], np.float64), None
        if sum_squares is not None:
            finish = FinishNorms(sum_squares.counts, self.clipping)
            partials, norms = np.empty(sum_squares.shape), np.empty(finish.shape)
            sum_squares.on_cpu([partials], [table, *columns[GRADIENTS], *columns[MASKS]])
            finish.on_cpu([norms], [partials])
            self._backend.write(self._norm, norms[0])
        return apply_rule.apply(columns, table, norms)

    def _varying(self, columns: Columns) -> Sequence[int]:
        """The columns that may hold other operands at each run."""
        return (GRADIENTS, WEIGHTS) if self._keeps_state else range(len(columns))

    def _replay(self, columns: Columns, rows: Rows, addresses: list[bytes] | None = None) -> None:
        varying = self._varying(columns)
        if (recording := self._recording) is None:
            from .._engine.recording import RecordedFunction, stand_in

            stand_ins = [
                [x and stand_in(x) for x in column] if i in varying else column
                for i, column in enumerate(columns)
            ]
            arguments = [x.storage for i in varying for x in stand_ins[i] if x is not None]
            launch = partial(self.launch, stand_ins, list)
            recording = RecordedFunction(self._backend, self._workspace, launch, arguments)
            self._recording = recording
        storages = (x.storage for i in varying for x in columns[i] if x is not None)
        values = values_of(recording.feeds, rows)
        recording.replay(storages, values, hold=recording.staging, addresses=addresses)

    def _run_on_copies(self, columns: Columns, rows: Rows) -> None:
        """A composite rule needs whole tensors, so each NumPy array is uploaded and read back."""

        def on_device(x: Any) -> Any:
            return self._backend.upload(x, shader_type(x.dtype)) if type(x) is np.ndarray else x

        with np.errstate(over="ignore"):
            copies = [[*map(on_device, column)] for column in columns]
        self._replay(copies, rows)
        with held_firmly:
            for x, copy in zip(chain(*columns[WEIGHTS:]), chain(*copies[WEIGHTS:]), strict=True):
                if x is not copy:
                    self._backend.download(copy, x)
            self._clear_on_host(columns, range(len(self._flags)))

    def _clear_on_host(self, columns: Columns, tensors: Iterable[int]) -> None:
        """Zeroes the gradients that the device had copies of, which needs no download."""
        for i in tensors:
            if self._flags[i].clear_gradient and type(columns[GRADIENTS][i]) is np.ndarray:
                columns[GRADIENTS][i][...] = 0

    def _stream(self, columns: Columns, rows: Rows) -> None:
        """NumPy arrays pass through the device in waves. It starts anew if an import is refused."""
        from .._engine.streaming import Stream, import_candidates, importable

        if self._import_candidates is None:
            self._import_candidates = import_candidates(self._backend, columns)
        is_done = False
        while not is_done:
            imported = importable(self._backend, columns, self._import_candidates)
            if self._streamed is None or self._streamed[0].imported != imported:
                scales = range(STATES + len(self._rule.states), len(columns))
                stream = Stream(self._backend, columns, self._varying(columns), scales, imported)
                self._streamed = stream, self._passes(stream, len(columns))
            stream, passes = self._streamed
            is_done = stream.run(columns, passes, rows)
        self._clear_on_host(columns, [i for column, i in stream.mirrored if column == GRADIENTS])

    def _passes(self, stream: Stream, column_count: int) -> list[Pass]:
        """With several waves, all the gradients first pass through once, for the norms."""
        from .._engine.recording import RecordedFunction
        from .._engine.streaming import Pass
        from .._kernels.update.tables import partial_counts

        backend, rule, waves = self._backend, cast(Rule, self._rule), stream.waves
        counts, firsts, partials, norms = [0] * len(self._flags), {}, None, None
        if self.clipping.needs_norms:
            for wave in waves:
                firsts[wave] = sum(counts) * NORM_WIDTH
                wave_counts = partial_counts(backend, wave.columns[:WEIGHTS])
                for (tensor, _, _), count in zip(wave.stretches, wave_counts, strict=True):
                    counts[tensor] += count
            shapes = (max(1, sum(counts)), NORM_WIDTH), FinishNorms(counts, self.clipping).shape
            partials, norms = backend.allocate([(shape, FLOAT32) for shape in shapes])

        def flags_of(tensor: int, start: int) -> TensorFlags:
            whole = self._flags[tensor]
            clears = whole.clear_gradient and (GRADIENTS, tensor) not in stream.mirrored
            return whole._replace(clear_gradient=clears, noise=whole.noise + start // SCALED_BLOCK)

        def work(wave: Wave, measures: bool, updates: bool) -> None:
            table, tensors = self._table(), [tensor for tensor, _, _ in wave.stretches]
            flags = [flags_of(tensor, start) for tensor, start, _ in wave.stretches]
            if partials is not None and measures and flags:
                sums = SumSquares(backend, flags, wave.columns)
                target = partials.at(dense(sums.shape, FLOAT32, firsts[wave]))
                backend.launch(sums, *sums.operands(table, target, wave.columns))
            if partials is not None and updates and wave is waves[0]:
                self._finish_norms(counts, partials, norms)
            if updates and flags:
                op = ApplyRule(rule, flags, self.clipping, tensors, wave.columns)
                backend.launch(op, *op.operands(table, norms, wave.columns))

        def recordings(measures: bool, updates: bool) -> list[RecordedFunction]:
            works = [(partial(work, wave, measures, updates), wave.arguments) for wave in waves]
            return [RecordedFunction(backend, self._workspace, *pair) for pair in works]

        every, written = range(column_count), range(WEIGHTS, column_count)
        if partials is None or len(waves) == 1:
            return [Pass(recordings(True, True), every, written)]
        measuring = Pass(recordings(True, False), [GRADIENTS], ())
        return [measuring, Pass(recordings(False, True), every, written)]
