"""L-BFGS. It evaluates the loss itself, and decides on the host what to do next."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import isfinite
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .._array.arithmetic import MULTIPLY, MULTIPLY_ADD, where
from .._array.array import Array, tensor_of, wrap
from .._array.modes import no_grad, refuse_reading
from .._array.operands import apply, store
from .._base.checks import choice, count, finite
from .._base.dtypes import FLOAT32, DType, maths_dtype
from .._base.errors import Error
from .._base.interrupts import held_firmly
from .._base.tensor import Tensor, dense, empty
from .._engine.backend import Backend
from .._engine.cpu import CPU
from .._update.operands import (
    check_gradient,
    check_weights,
    clear,
    gradient_operands,
    note_changes,
    operand_of,
)
from .._update.sparse import as_sparse, drop_sparse
from ..learning._sgd import SGD
from ._core import Core
from ._line_search import Trial, strong_wolfe
from ._optimizer import Optimizer
from ._parameters import Gradients, Params, weights_of
from ._settings import Options, Plain, Real, Settings, settings_in
from ._state import AVERAGE, Clock, Entry, Form, Progress
from ._step import average_rate

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LEAST_CURVATURE = 1e-10
# In a checkpoint each of their items is a state of its own, such as "old_dirs.3".
_LISTS = "old_dirs", "old_stps"
_VECTORS = "d", "prev_flat_grad"
_CLIPS = "max_grad_norm", "max_tensor_grad_norm", "max_grad_value"
Vector = Any  # all the parameters as one: a device array, or on the CPU a NumPy array
_START = dict(func_evals=0, n_iter=0, t=0.0, H_diag=1.0, prev_loss=0.0)


class LBFGS(Optimizer):
    """Limited-memory BFGS (Liu and Nocedal, 1989), for losses that do not change between calls.

    `step(closure)` takes up to `max_iter` iterations. The closure computes the loss and its
    gradients afresh, and returns the loss. The history is 2 · history_size vectors as long as all
    the parameters together, and is kept on the device, in the state of the first parameter.
    """

    rule = SGD  # only to check the parameters
    states = ()
    numbers = tuple(_START)
    checks = {
        "max_iter": Plain(count),
        "max_eval": Plain(count),
        "tolerance_grad": Plain(finite),
        "tolerance_change": Plain(finite),
        "history_size": Plain(partial(count, least=1)),
        "line_search_fn": Plain(partial(choice, choices=(None, "strong_wolfe"))),
    }

    def __init__(
        self,
        params: Params,
        lr: Real = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        max_eval = count("max_iter", max_iter) * 5 // 4 if max_eval is None else max_eval
        super().__init__(params, settings_in(locals()), options)
        _refuse_groups(len(self.param_groups))

    @staticmethod
    def check_together(group: Settings) -> None:
        if clips := [name for name in _CLIPS if group[name] is not None]:
            raise ValueError(f"LBFGS cannot take {clips[0]}, since it needs the true gradients")
        if group["state_dtype"] != "float32":
            raise ValueError("LBFGS cannot take a state_dtype, since its history must be exact")

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        _refuse_groups(2)

    def minimize(self, loss: Any) -> NoReturn:
        raise Error("LBFGS needs all the gradients at once, so use its step(closure)")

    def step(
        self, closure: Callable[[], Any] | None = None, gradients: Gradients | None = None
    ) -> Any:
        """Iterate, and return the closure's first value. If that raises, nothing has changed.

        `gradients` are arrays that the closure fills, for parameters that have no `.grad`.
        """
        if not callable(closure):
            raise TypeError("LBFGS needs a closure, which computes the loss and its gradients")
        refuse_reading("the loss, which LBFGS needs,")
        self._core.refuse_while_averaged("step()")
        self._core.refresh()
        _refuse_groups(len(self.param_groups))
        return _Step(self._core, closure, gradients).run()

    @staticmethod
    def to_torch_state(state: dict[str, Any]) -> dict[str, Any]:
        if "n_iter" not in state:
            return state
        shown = {name: value for name, value in state.items() if "." not in name}
        shown |= {name: int(state[name]) for name in ("func_evals", "n_iter")}
        if "ro" in state:
            shown["ro"] = [*np.asarray(state["ro"])]
            shown |= {x: [state[f"{x}.{i}"] for i in range(len(shown["ro"]))] for x in _LISTS}
        return shown

    @staticmethod
    def from_torch_state(state: dict[str, Any]) -> dict[str, Any]:
        if "n_iter" not in state:
            return state
        stored: dict[str, Any] = _START | {
            name: x for name, x in state.items() if name != "al" and x is not None
        }
        for name in _LISTS:
            stored |= {f"{name}.{i}": vector for i, vector in enumerate(stored.pop(name, ()))}
        return stored | ({"ro": [*map(float, stored["ro"])]} if "ro" in stored else {})

    @staticmethod
    def further_forms(
        entries: Sequence[Entry], entry: Entry, progress: Progress, names: Collection[str]
    ) -> dict[str, Form]:
        if not dict(progress.numbers).get("n_iter"):
            return {}
        if entry is not entries[0]:
            raise ValueError(f"LBFGS keeps its history with the first parameter, not {entry.label}")
        weights = weights_of(entries)
        length, dtype = sum(name.startswith(_LISTS[0]) for name in names), vector_dtype(weights)
        vectors = [*_VECTORS, *(f"{name}.{i}" for name in _LISTS for i in range(length))]
        forms = dict.fromkeys(vectors, ((sum(x.size for x in weights),), dtype))
        return forms | {"ro": ((length,), dtype)}


def _refuse_groups(group_count: int) -> None:
    if group_count != 1:
        raise ValueError("LBFGS takes one parameter group, since it treats all as one vector")


class _Step:
    """One call of `step`. It works on a copy of the state, which the optimizer gets at the end."""

    def __init__(self, core: Core, closure: Callable[[], Any], gradients: Gradients | None) -> None:
        self._core, self._closure, self._given = core, closure, gradients
        (self._group,), self._entries = core.current_settings(), core.parameters.entries
        self._backend, weights = core.backend, weights_of(self._entries)
        for entry, memory in zip(self._entries, weights, strict=True):
            check_weights(self._backend, memory, entry.label)
        self._flat = flat = Flat(self._backend, weights)
        masks = [operand_of(entry.mask) for entry in self._entries]
        self._mask = None if all(x is None for x in masks) else flat.joined(masks, 1.0)
        self._sign = -1 if self._group["maximize"] else 1

        first = self._entries[0]
        self._numbers = _START | dict(first.clock.progress.numbers)
        arrays = {name: flat.loaded(x) for name, x in first.arrays.items()}
        if "d" in arrays and (arrays["d"].size, arrays["d"].dtype) != (flat.size, flat.dtype):
            raise ValueError("the parameters no longer fit LBFGS's history; clear its state")
        self._direction, self._previous = (arrays.get(name) for name in _VECTORS)
        # Each is a change of the gradient, the move that caused it, and 1 over their product.
        self._history = [
            (*(arrays[f"{name}.{i}"] for name in _LISTS), rho)
            for i, rho in enumerate(np.asarray(arrays.get("ro", ())).tolist())
        ]

    def _position(self) -> Vector:
        return self._flat.joined(weights_of(self._entries))

    def _move_to(self, position: Vector) -> None:
        with held_firmly:
            self._flat.write(position, weights_of(self._entries))
            note_changes([entry.data for entry in self._entries])

    def _evaluate(self) -> tuple[float, Vector, Any]:
        """The loss, its gradient, and what the closure has returned."""
        result = self._closure()
        if result is None:
            raise TypeError("the closure of LBFGS must return the loss")
        loss = self._sign * float(result.item() if hasattr(result, "item") else result)
        entries, given = self._core.parameters.with_gradients(self._given)
        if not entries:
            raise Error("the closure of LBFGS has left no gradient; call backward() in it")
        dense = [x if (own := as_sparse(x)) is None else own.numpy() for x in given]
        tensors = gradient_operands(dense, [e.label for e in entries])
        clears = self._group["clear_grad"]
        for entry, x, weights in zip(entries, tensors, weights_of(entries), strict=True):
            check_gradient(self._backend, x, weights, entry.label, clears)
        by_entry = dict(zip(entries, tensors, strict=True))
        gradient = self._flat.joined([*map(by_entry.get, self._entries)])
        for entry in entries if clears else ():
            if not drop_sparse(entry.parameter):
                clear(by_entry[entry])
        if (factor := self._sign / (self._group["grad_scale"] or 1)) != 1:
            gradient = gradient * factor
        self._numbers["func_evals"] += 1
        return loss, self._masked(gradient), result

    def _masked(self, vector: Vector, otherwise: Any = 0.0) -> Vector:
        return vector if self._mask is None else self._flat.where(self._mask, vector, otherwise)

    def run(self) -> Any:
        loss, gradient, result = self._evaluate()
        start, timeline = self._position(), self._core.timeline
        try:
            end_loss = self._iterate(loss, gradient)
            end = self._position()
            if self._group["skip_nonfinite"] and not isfinite(end_loss + largest(end)):
                self._move_to(start)
                timeline.skipped_steps += 1
                return result
            averages = self._averages(start, end)
        except BaseException:
            self._move_to(start)
            raise
        with held_firmly:
            self._commit(averages)
            timeline.record((), None, may_skip=False)
        return result

    def _iterate(self, loss: float, gradient: Vector) -> float:
        """Returns the last loss that it has seen."""
        group, numbers, evaluations = self._group, self._numbers, 1
        tolerance = group["tolerance_change"]
        for left in reversed(range(group["max_iter"])):
            if largest(gradient) <= group["tolerance_grad"]:
                break
            with no_grad(), np.errstate(all="ignore"):
                t = self._choose_direction(gradient)
            direction, numbers["prev_loss"], numbers["t"] = self._direction, loss, t
            here = Trial(0.0, loss, float(dot(gradient, direction)), gradient)
            if here.slope > -tolerance:
                break
            position, size = self._position(), largest(direction)
            if group["line_search_fn"] and isfinite(here.slope):
                evaluate = partial(self._try, position, direction)
                trial, used = strong_wolfe(evaluate, here, t, size, group["max_eval"] - evaluations)
                (t, loss, _, gradient), numbers["t"] = trial, trial.t
                self._move_to(plus(position, t, direction))
            else:
                self._move_to(plus(position, t, direction))
                loss, gradient, _ = self._evaluate() if left else (loss, gradient, None)
                used = 1
            evaluations += used
            has_stalled = abs(t) * size <= tolerance or abs(loss - here.loss) < tolerance
            if has_stalled or evaluations >= group["max_eval"] or not isfinite(loss):
                break
        return loss

    def _try(self, position: Vector, direction: Vector, t: float) -> Trial:
        self._move_to(plus(position, t, direction))
        loss, gradient, _ = self._evaluate()
        return Trial(t, loss, float(dot(gradient, direction)), gradient)

    def _choose_direction(self, gradient: Vector) -> float:
        """By the two-loop recursion, which reads nothing back. Returns the step length to try."""
        numbers, lr, direction = self._numbers, float(self._group["lr"]), -gradient
        numbers["n_iter"] += 1
        if self._direction is None:
            lr /= max(1.0, float(abs(gradient).sum()))
        else:
            self._remember(gradient - self._previous, self._direction * float(numbers["t"]))
            alphas = []
            for change, move, rho in reversed(self._history):
                alphas.append(dot(move, direction) * rho)
                direction = plus(direction, -alphas[-1], change)
            direction = direction * float(numbers["H_diag"])
            for change, move, rho in self._history:
                direction = plus(direction, alphas.pop() - dot(change, direction) * rho, move)
        self._direction, self._previous = self._masked(direction), gradient  # A mask may be new.
        return lr

    def _remember(self, change: Vector, move: Vector) -> None:
        if (curvature := float(dot(change, move))) > _LEAST_CURVATURE:
            rho = float(self._flat.dtype.type(1 / curvature))  # as it is stored
            self._history = [*self._history, (change, move, rho)][-self._group["history_size"] :]
            self._numbers["H_diag"] = float(np.divide(curvature, float(dot(change, change))))

    def _averages(self, start: Vector, end: Vector) -> tuple[list[Any], Vector] | None:
        """Their arrays, and the values that those are to get."""
        if self._group["ema_decay"] is None:
            return None
        core, entries, flat = self._core, self._entries, self._flat
        arrays = [entry.arrays.get(AVERAGE) for entry in entries]
        if any(x is None for x in arrays):
            bare = [Entry(entry.parameter) for entry in entries]
            made = core.new_states(core.configs_of([self._group]), bare, weights_of(entries))
            arrays, mean = [own[AVERAGE] for own in made], start
        else:
            mean = flat.joined([operand_of(x) for x in arrays])  # type: ignore[arg-type]
        rate = average_rate(self._group, entries[0].clock.progress.step + 1)
        return arrays, self._masked(plus(mean, rate, end - mean), end)

    def _commit(self, averages: tuple[list[Any], Vector] | None) -> None:
        first, flat, vectors = self._entries[0], self._flat, {}
        if self._direction is not None:
            vectors = dict(zip(_VECTORS, (self._direction, self._previous), strict=True))
            vectors["ro"] = np.array([rho for _, _, rho in self._history], flat.dtype)
        for i, pair in enumerate(self._history):
            vectors |= {f"{name}.{i}": x for name, x in zip(_LISTS, pair, strict=False)}
        kept = {name: x for name, x in first.arrays.items() if name == AVERAGE}
        first.arrays = kept | {name: flat.stored(x) for name, x in vectors.items()}
        # A checkpoint holds only finite numbers. If one is not, neither are the weights.
        numbers = tuple((name, x if isfinite(x) else 0.0) for name, x in self._numbers.items())
        first.clock = Clock(Progress(first.clock.progress.step + 1, numbers=numbers))
        if averages is not None:
            flat.write(averages[1], [*map(operand_of, averages[0])])
            for entry, array in zip(self._entries, averages[0], strict=True):
                entry.arrays[AVERAGE] = array


def dot(a: Vector, b: Vector) -> Any:
    """The dot product, which is not read back from the device."""
    return apply(MULTIPLY, a, b, over=[0]) if isinstance(a, Array) else np.vdot(a, b)


def plus(a: Vector, factor: Any, b: Vector) -> Vector:
    with np.errstate(all="ignore"):
        return apply(MULTIPLY_ADD, b, factor, a) if isinstance(a, Array) else a + factor * b


def largest(a: Vector) -> float:
    """The largest magnitude."""
    return float(abs(a).max()) if a.size else 0.0


def vector_dtype(weights: Sequence[Any]) -> DType:
    return max((maths_dtype(x.dtype) for x in weights), key=lambda dtype: dtype.itemsize)


class Flat:
    """Joins tensors into one vector, and back. They are `Tensor`s on Vulkan, or NumPy arrays."""

    def __init__(self, backend: Backend, weights: Sequence[Any]) -> None:
        self._backend, self.dtype = backend, vector_dtype(weights)
        ends = [*accumulate((x.size for x in weights), initial=0)]
        self.size, self._places = ends[-1], [slice(*pair) for pair in pairwise(ends)]

    def joined(self, tensors: Sequence[Any], absent: float = 0.0) -> Vector:
        """`absent` fills the place of a tensor that is None."""
        backend, pairs = self._backend, zip(tensors, self._places, strict=True)
        if Tensor not in map(type, tensors):
            values = np.empty(self.size, self.dtype)
            for x, place in pairs:
                values[place].reshape(-1 if x is None else x.shape)[...] = (
                    absent if x is None else x
                )
            return values if backend is CPU else wrap(backend.upload(values))
        vector = empty(backend, (self.size,))
        for x, place in pairs:
            x = backend.upload(x, FLOAT32) if isinstance(x, np.ndarray) else x
            shape = (place.stop - place.start,) if x is None else x.shape
            store(vector.at(dense(shape, FLOAT32, place.start)), absent if x is None else wrap(x))
        return wrap(vector)

    def write(self, vector: Vector, tensors: Sequence[Any]) -> None:
        values = np.asarray(vector) if np.ndarray in map(type, tensors) else None
        for x, place in zip(tensors, self._places, strict=True):
            if type(x) is Tensor:
                store(x, wrap(tensor_of(vector).at(dense(x.shape, FLOAT32, place.start))))
            elif values is not None:
                x[...] = values[place].reshape(x.shape)

    def where(self, mask: Vector, a: Vector, b: Any) -> Vector:
        return (np.where if self._backend is CPU else where)(mask, a, b)

    def stored(self, vector: Vector) -> Array:
        """As a state, with no copy."""
        if self._backend is CPU:
            return wrap(CPU.wrap(vector))
        return vector if isinstance(vector, Array) else wrap(self._backend.upload(vector))

    def loaded(self, state: Any) -> Vector:
        return operand_of(state) if self._backend is CPU else state
