"""A rule, prepared for tensors of given layouts. Optimizers, direct calls and Thinc all run this.

On the CPU a step's operations run at once, and inside a captured function they join its trace.
Otherwise they are recorded once. The modules for that are imported on first use, to keep the
import short.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from .._array.modes import mode
from .._base.dtypes import FLOAT32, DType, maths_dtype, shader_type
from .._base.errors import Error
from .._base.interrupts import held_firmly
from .._base.tensor import Shape
from .._engine.backend import Backend
from .._engine.trace import values_of
from .._kernels.update.rule import (
    GRADIENTS,
    WEIGHTS,
    Clipping,
    Columns,
    Hyperparameters,
    Rule,
    TensorFlags,
)
from ._composite import Composite
from ._operands import check_capturable, layouts
from ._step import AnyRule, Step, as_given

if TYPE_CHECKING:
    from .._engine.workspace import Workspace

_Run = Callable[[Columns, Sequence[Hyperparameters]], None]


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


class Update:
    """It keeps no operand alive or, with `keeps_state`, all but the gradients and weights."""

    def __init__(
        self, step: Step, workspace: Workspace | None, columns: Columns, keeps_state: bool = False
    ) -> None:
        self.step, self._workspace = step, workspace
        self._varying = (GRADIENTS, WEIGHTS) if keeps_state else range(len(columns))
        self._recording: Any = None
        self._streamed: _Run | None = None
        self._on_host = workspace is not None and np.ndarray in map(type, chain(*columns))
        if workspace is None:
            step.prepare(columns)
        elif self._on_host and isinstance(step.rule, Rule):
            from ._streamed import StreamedStep

            self._streamed = StreamedStep(step, workspace, columns, self._varying).run

    def run(
        self,
        columns: Columns,
        rows: Sequence[Hyperparameters],
        addresses: list[bytes] | None = None,
    ) -> None:
        """One step with these hyperparameters.

        `addresses` are those of the gradients and weights, if the caller has them at hand.
        """
        if (capture := mode.capture) is not None and capture.trace is not None:
            self.step.launch(columns, lambda _: rows)
            capture.hyperparameters.append(rows)
        elif self._workspace is None:
            self.step.run_on_cpu(columns, rows)
        elif not self._on_host:
            self._replay(rows, columns, addresses)
        elif self._streamed is not None:
            self._streamed(columns, rows)
        else:
            self._run_on_copies(columns, rows)

    def _replay(
        self,
        rows: Sequence[Hyperparameters],
        columns: Columns,
        addresses: list[bytes] | None = None,
    ) -> None:
        recording = self._recording = self._recording or self._record(columns)
        storages = (x.storage for i in self._varying for x in columns[i] if x is not None)
        values = values_of(recording.feeds, rows)
        recording.replay(storages, values, hold=recording.staging, addresses=addresses)

    def _record(self, columns: Columns) -> Any:
        from .._engine.recording import RecordedFunction, stand_in

        own = [
            [x and stand_in(x) for x in c] if i in self._varying else c
            for i, c in enumerate(columns)
        ]
        arguments = [x.storage for i in self._varying for x in own[i] if x is not None]
        backend, workspace = cast(Any, (self.step.backend, self._workspace))
        return RecordedFunction(
            backend, workspace, partial(self.step.launch, own, as_given), arguments
        )

    def _run_on_copies(self, columns: Columns, rows: Sequence[Hyperparameters]) -> None:
        """A composite rule needs whole tensors, so each NumPy array is uploaded and read back."""
        backend = self.step.backend
        with np.errstate(over="ignore"):
            copies = [
                [
                    backend.upload(x, shader_type(x.dtype)) if type(x) is np.ndarray else x
                    for x in column
                ]
                for column in columns
            ]
        self._replay(rows, copies)
        with held_firmly:
            for x, copy in zip(chain(*columns[WEIGHTS:]), chain(*copies[WEIGHTS:]), strict=True):
                if x is not copy:
                    x[...] = backend.download(copy)
            self.step.clear_host_gradients(columns, range(len(columns[GRADIENTS])))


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
    key = rule, layouts(backend, operands), flags, clipping, structures, mode.autocast
    if backend.current_trace() is not None:
        check_capturable(operands)
    if (update := cache.find(key)) is None:
        check()
        step = Step(backend, rule, flags, clipping, structures)
        update = cache.add(key, partial(Update, step, cache.workspace, columns))
    return cast(Update, update)
