"""A rule, prepared for tensors of given layouts. Optimizers, direct calls and Thinc all run this.

A step is a few operations of the engine. On Vulkan they are recorded once, NumPy arrays are
streamed through them, and inside a captured function they join its trace.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np

from .._base.dtypes import FLOAT32, DType, maths_dtype
from .._base.errors import Error
from .._base.tensor import Shape, Tensor, dense, empty
from .._engine.backend import Backend
from .._engine.recording import Recording, record_function
from .._engine.streaming import Pass, Stream, Wave, importable, run_on_copies
from .._engine.trace import local
from .._engine.vulkan import VulkanBackend
from .._engine.workspace import Workspace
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
from .._kernels.update.tables import partial_counts
from .._vulkan.gpu import Gpu
from ._composite import Composite, CompositeStep, RowsOf, WholeTensor, hyperparameter_table
from ._operands import check_capturable, layouts

AnyRule = Rule | Composite
# Waits for the latest step, and gives the norm of all its gradients: NaN or inf if any is.
NormReader = Callable[[], float]


def check_rule(backend: Backend, rule: AnyRule) -> None:
    if backend.name == "cpu" and isinstance(rule, Rule) and rule.function is None:
        raise Error(f"{rule.shader} has no Python rule, so it needs a Vulkan device")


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
    return norm_from(backend.download(norm).tolist())


def _as_given(rows: Sequence[Hyperparameters]) -> Sequence[Hyperparameters]:
    return rows


class Update:
    """`structures` has, for each tensor, a composite rule's settings.

    It keeps no operand alive or, with `keeps_state`, all but the gradients and weights.
    """

    def __init__(
        self,
        backend: Backend,
        workspace: Workspace | None,
        rule: AnyRule,
        columns: Columns,
        flags: Sequence[TensorFlags],
        clipping: Clipping,
        structures: Sequence[tuple[Any, ...]] = (),
        keeps_state: bool = False,
    ) -> None:
        self._backend, self._workspace, self._rule = backend, workspace, rule
        self._flags, self._clipping, self._structures = flags, clipping, structures
        self._row_count = 1 + max(own.row for own in flags)
        self._writes = range(WEIGHTS, len(columns))
        self.read_norm: NormReader | None = None
        if clipping.needs_norms:
            (self._norm,) = backend.allocate(
                [((NORM_WIDTH,), backend.scalar_type)], for_reading=True
            )
            self.read_norm = partial(_read_norm, backend, self._norm)
        self._on_host = workspace is not None and np.ndarray in map(type, chain(*columns))
        self._varying = (GRADIENTS, WEIGHTS) if keeps_state else range(len(columns))
        self._recording: Recording | None = None
        self._stream: tuple[Stream, list[Pass]] | None = None
        if not self._on_host:
            self._prepare(columns)

    def _prepare(self, columns: Columns) -> None:
        if self._clipping.needs_norms:
            self._counts = self._partial_counts(columns)
            self._sum_squares = SumSquares(self._flags, columns)
        if isinstance(self._rule, Rule):
            tensors = range(len(self._flags))
            self._apply_rule = ApplyRule(self._rule, self._flags, self._clipping, tensors, columns)

    def _partial_counts(self, columns: Columns) -> list[int]:
        backend = self._backend
        return (
            partial_counts(backend, columns) if isinstance(backend, Gpu) else [1] * len(columns[0])
        )

    def launch(self, columns: Columns, rows_of: RowsOf) -> None:
        """Its operations, at once or into this thread's trace. No operand is streamed."""
        backend, rule, norms = self._backend, self._rule, None
        table = self._table(rows_of)
        if self._clipping.needs_norms:
            partials = empty(backend, (max(1, sum(self._counts)), NORM_WIDTH), backend.scalar_type)
            backend.launch(
                self._sum_squares, [partials], [table, *columns[GRADIENTS], *columns[MASKS]]
            )
            norms = self._finish_norms(self._counts, partials)
        if isinstance(rule, Rule):
            backend.launch(self._apply_rule, *self._apply_rule.operands(table, norms, columns))
        else:
            step = CompositeStep(backend, rule, self._clipping, norms, rows_of, self._row_count)
            for index, operands in enumerate(zip(*columns, strict=True)):
                if operands[WEIGHTS].size:
                    WholeTensor(
                        step, index, operands, self._flags[index], self._structures[index]
                    ).move()

    def _table(self, rows_of: RowsOf) -> Tensor:
        return hyperparameter_table(self._backend, self._rule.scalars, self._row_count, rows_of)

    def _finish_norms(
        self, counts: Sequence[int], partials: Tensor, norms: Tensor | None = None
    ) -> Tensor:
        backend, finish = self._backend, FinishNorms(counts, self._clipping)
        norms = norms or empty(backend, finish.shape, backend.scalar_type)
        backend.launch(finish, [norms], [partials])
        if local.trace is not None:
            local.trace.own(self._norm.storage)
        backend.copy(norms.at(self._norm.layout), self._norm)
        return norms

    def run(
        self, columns: Columns, rows: Sequence[Hyperparameters], addresses: list[Any] | None = None
    ) -> None:
        """One step with these hyperparameters. In a capture, every replay has the same.

        `addresses` are those of the varying operands, if the caller has them at hand.
        """
        if self._workspace is None or local.trace is not None:
            self.launch(columns, lambda _: rows)
            if local.trace is not None and local.trace.checksums is not None:
                local.trace.checksums[-len(local.trace.calls)] = hash(repr(rows))
        elif not self._on_host:
            self._replay(rows, columns, addresses)
        elif isinstance(self._rule, Rule):
            self._run_streamed(self._rule, columns, rows)
        else:
            run_on_copies(self._backend, columns, self._writes, partial(self._replay, rows))
            self._clear_on_host(columns, lambda _: True)

    def _replay(
        self, rows: Sequence[Hyperparameters], columns: Columns, addresses: list[Any] | None = None
    ) -> None:
        if self._recording is None:
            self._prepare(columns)
            self._recording = self._record(
                partial(self.launch, rows_of=_as_given), columns, self._varying
            )
        storages = (x.storage for i in self._varying for x in columns[i] if x is not None)
        self._recording.replay(storages, self._recording.values_to_feed(rows), addresses=addresses)

    def _record(
        self, function: Callable[[Columns], object], columns: Columns, varying: Collection[int]
    ) -> Recording:
        return record_function(
            cast(VulkanBackend, self._backend),
            cast(Workspace, self._workspace),
            function,
            columns,
            varying,
        )

    def _run_streamed(self, rule: Rule, columns: Columns, rows: Sequence[Hyperparameters]) -> None:
        backend, is_done = cast(VulkanBackend, self._backend), False
        while not is_done:
            imported, prepared = importable(backend, columns), self._stream
            if prepared is None or prepared[0].imported != imported:
                stream = Stream(
                    backend, columns, self._writes[STATES + len(rule.states) - WEIGHTS :], imported
                )
                prepared = self._stream = stream, self._passes(rule, stream)
            is_done = prepared[0].run(columns, prepared[1], rows)
        self._clear_on_host(columns, lambda tensor: (GRADIENTS, tensor) not in imported)

    def _clear_on_host(self, columns: Columns, is_copied: Callable[[int], bool]) -> None:
        """That is cheaper than to fetch a copy's zeros."""
        for tensor, (gradient, own) in enumerate(zip(columns[GRADIENTS], self._flags, strict=True)):
            if own.clear_gradient and type(gradient) is np.ndarray and is_copied(tensor):
                gradient[...] = 0

    def _passes(self, rule: Rule, stream: Stream) -> list[Pass]:
        """With several waves, all the gradients first pass through once, for the norms."""
        backend, waves, clipping = self._backend, stream.waves, self._clipping
        counts, firsts = [0] * len(self._flags), {}
        for wave in waves:
            firsts[wave] = sum(counts)
            for (tensor, _, _), count in zip(
                wave.stretches, self._partial_counts(wave.columns), strict=True
            ):
                counts[tensor] += count
        shapes = (max(1, sum(counts)), NORM_WIDTH), FinishNorms(counts, clipping).shape
        partials, norms = (
            backend.allocate([(s, FLOAT32) for s in shapes])
            if clipping.needs_norms
            else (None, None)
        )

        def work(wave: Wave, measures: bool, updates: bool, columns: Columns) -> None:
            table, flags = self._table(_as_given), []
            for tensor, start, _ in wave.stretches:
                own = self._flags[tensor]
                clears = own.clear_gradient and (GRADIENTS, tensor) not in stream.mirrored
                flags.append(
                    own._replace(clear_gradient=clears, noise=own.noise + start // SCALED_BLOCK)
                )
            if partials is not None and measures and flags:
                shape = sum(self._partial_counts(columns)), NORM_WIDTH
                own_partials = partials.at(dense(shape, FLOAT32, firsts[wave] * NORM_WIDTH))
                backend.launch(
                    SumSquares(flags, columns),
                    [own_partials],
                    [table, *columns[GRADIENTS], *columns[MASKS]],
                )
            if partials is not None and updates and wave is waves[0]:
                self._finish_norms(counts, partials, norms)
            if updates and flags:
                op = ApplyRule(
                    rule, flags, clipping, [tensor for tensor, _, _ in wave.stretches], columns
                )
                backend.launch(op, *op.operands(table, norms, columns))

        def recordings(measures: bool, updates: bool) -> list[Recording]:
            return [
                self._record(
                    partial(work, wave, measures, updates), wave.columns, range(len(wave.columns))
                )
                for wave in waves
            ]

        measuring = (
            [Pass(recordings(True, False), [GRADIENTS], ())] if partials and len(waves) > 1 else []
        )
        return [
            *measuring,
            Pass(recordings(not measuring, True), range(self._writes.stop), self._writes),
        ]


def prepared(
    backend: Backend,
    rule: AnyRule,
    columns: Columns,
    flags: Sequence[TensorFlags],
    clipping: Clipping = Clipping(),  # noqa: B008
    structures: Sequence[tuple[Any, ...]] = (),
    check: Callable[[], None] = lambda: None,
) -> Update:
    """From the device's own cache. `check` is skipped for layouts that have passed it."""
    cache, operands = backend.cache, [*chain(*columns)]
    key = rule, layouts(backend, operands), flags, clipping, structures
    if backend.current_trace() is not None:
        check_capturable(operands)
    if (update := cache.find(key)) is None:
        check()
        prepare = partial(
            Update, backend, cache.workspace, rule, columns, flags, clipping, structures
        )
        update = cache.add(key, prepare)
    return cast(Update, update)
