"""A step on NumPy arrays, cut into the waves in which they pass through a Vulkan device."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import cast

from .._base.dtypes import FLOAT32
from .._base.tensor import dense
from .._engine.recording import RecordedFunction
from .._engine.streaming import Pass, Place, Stream, Wave, import_candidates, importable
from .._engine.vulkan import VulkanBackend
from .._engine.workspace import Workspace
from .._kernels.update.ops import NORM_WIDTH, ApplyRule, FinishNorms, SumSquares
from .._kernels.update.rule import (
    GRADIENTS,
    SCALED_BLOCK,
    STATES,
    WEIGHTS,
    Columns,
    Hyperparameters,
    Rule,
    TensorFlags,
)
from .._kernels.update.tables import partial_counts
from ._step import Step, as_given


class StreamedStep:
    def __init__(
        self, step: Step, workspace: Workspace, columns: Columns, varying: Collection[int]
    ) -> None:
        self._step, self._workspace, self._varying = step, workspace, varying
        self._backend = cast(VulkanBackend, step.backend)
        self._candidates = import_candidates(self._backend, columns)
        self._prepared: tuple[Stream, list[Pass], list[int]] | None = None

    def run(self, columns: Columns, rows: Sequence[Hyperparameters]) -> None:
        is_done = False
        while not is_done:
            imported = importable(self._backend, columns, self._candidates)
            prepared = self._prepared
            if prepared is None or prepared[0].imported != imported:
                prepared = self._prepared = self._prepare(columns, imported)
            stream, passes, cleared_on_host = prepared
            is_done = stream.run(columns, passes, rows)
        self._step.clear_host_gradients(columns, cleared_on_host)

    def _prepare(
        self, columns: Columns, imported: frozenset[Place]
    ) -> tuple[Stream, list[Pass], list[int]]:
        """With several waves, all the gradients first pass through once, for the norms."""
        backend, step, rule = self._backend, self._step, cast(Rule, self._step.rule)
        scales = range(STATES + len(rule.states), len(columns))
        stream = Stream(backend, columns, self._varying, scales, imported)
        on_host = [
            i
            for i, own in enumerate(step.flags)
            if own.clear_gradient and (GRADIENTS, i) in stream.mirrored
        ]
        waves, counts, firsts, partials, norms = stream.waves, [0] * len(step.flags), {}, None, None
        if step.clipping.needs_norms:
            for wave in waves:
                firsts[wave] = sum(counts) * NORM_WIDTH
                for (tensor, _, _), count in zip(
                    wave.stretches, partial_counts(backend, wave.columns[:WEIGHTS]), strict=True
                ):
                    counts[tensor] += count
            shapes = (max(1, sum(counts)), NORM_WIDTH), FinishNorms(counts, step.clipping).shape
            partials, norms = backend.allocate([(shape, FLOAT32) for shape in shapes])

        def work(wave: Wave, measures: bool, updates: bool) -> None:
            table, tensors = step.table(as_given), [tensor for tensor, _, _ in wave.stretches]
            flags = [self._flags_of(stream, tensor, start) for tensor, start, _ in wave.stretches]
            if partials is not None and measures and flags:
                sums = SumSquares(backend, flags, wave.columns)
                own = partials.at(dense(sums.shape, FLOAT32, firsts[wave]))
                backend.launch(sums, *sums.operands(table, own, wave.columns))
            if partials is not None and updates and wave is waves[0]:
                step.finish_norms(counts, partials, norms)
            if updates and flags:
                op = ApplyRule(rule, flags, step.clipping, tensors, wave.columns)
                backend.launch(op, *op.operands(table, norms, wave.columns))

        def recordings(measures: bool, updates: bool) -> list[RecordedFunction]:
            works = [(partial(work, wave, measures, updates), wave.arguments) for wave in waves]
            return [RecordedFunction(backend, self._workspace, *pair) for pair in works]

        first = (
            [Pass(recordings(True, False), [GRADIENTS], ())] if partials and len(waves) > 1 else []
        )
        last = Pass(recordings(not first, True), range(len(columns)), range(WEIGHTS, len(columns)))
        return stream, [*first, last], on_host

    def _flags_of(self, stream: Stream, tensor: int, start: int) -> TensorFlags:
        own = self._step.flags[tensor]
        clears = own.clear_gradient and (GRADIENTS, tensor) not in stream.mirrored
        return own._replace(clear_gradient=clears, noise=own.noise + start // SCALED_BLOCK)
