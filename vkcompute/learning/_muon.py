"""Muon. Matrices of one shape are orthogonalized together, as a stack."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import sqrt
from typing import Any, NamedTuple, cast

from .._array.arithmetic import DIVIDE, MULTIPLY, MULTIPLY_ADD, maximum
from .._array.array import Array, backend_of, tensor_of, wrap
from .._array.functions import sqrt as square_root
from .._array.modes import mode
from .._array.operands import apply, run, store
from .._base.checks import choice, count, finite, flag, non_negative, several, up_to_one
from .._base.dtypes import FLOAT32
from .._base.tensor import Shape, dense, empty, strided
from .._kernels.elementwise import Elementwise
from .._kernels.matmul import Matmul
from .._kernels.update.rule import (
    SCALED_BLOCK,
    WEIGHTS,
    Columns,
    CommonScalars,
    Hyperparameters,
    Results,
    Rule,
    Values,
)
from .._update.composite import Composite, Stages, picked
from .._update.direct import AnyArray, DirectCalls, checked_rate, with_decay
from .._update.operands import as_operand
from ._sgd import SGD, plain_sgd

_MOST_IN_A_STACK = 2**24  # elements. The scratch memory is that of a few stacks.
_MOST_STEPS_ON_A_GRAM = 3  # Each multiplies its rounding errors by about 12.


class MuonMomentumScalars(NamedTuple):
    momentum: float
    one_minus_momentum: float
    nesterov: float


def muon_momentum(s: MuonMomentumScalars, result: Values, g: Values, m: Values) -> Results:
    m *= s.momentum
    m += s.one_minus_momentum * g
    return s.momentum * m + s.one_minus_momentum * g if s.nesterov else m, m


MUON_MOMENTUM = Rule("muon-momentum", MuonMomentumScalars, muon_momentum, ("signed",))


class MuonScalars(NamedTuple):
    lr: float
    momentum: float
    nesterov: float
    a: float
    b: float
    c: float
    epsilon: float


def muon_scalars(
    lr: float, momentum: float, nesterov: bool, coefficients: tuple[float, ...], epsilon: float
) -> MuonScalars:
    a, b, c = coefficients
    return MuonScalars(lr, momentum, float(nesterov), a, b, c, epsilon)


def iterations(name: str, value: Any) -> int:
    if (steps := count(name, value)) >= 100:
        raise ValueError(f"{name} must be below 100, not {steps}")
    return steps


def rate_adjustment(name: str, value: Any) -> Any:
    return choice(name, value, (None, "original", "match_rms_adamw"))


def _momentum(common: CommonScalars, s: MuonScalars) -> Hyperparameters:
    return common._replace(shrink=1.0), MuonMomentumScalars(s.momentum, 1 - s.momentum, s.nesterov)


def _moving(common: CommonScalars, s: MuonScalars) -> Hyperparameters:
    return common._replace(gradient_factor=1.0, max_value=float("inf")), plain_sgd(s.lr)


def _spacing(shape: Shape) -> int:
    """Each matrix of a stack starts where an update's chunk can."""
    return -(-shape[0] * shape[1] // SCALED_BLOCK) * SCALED_BLOCK


def _stacks(stages: Stages, weights: Sequence[Any]) -> Iterator[list[int]]:
    alike = defaultdict(list)
    for index, own in enumerate(weights):
        if own.size:
            alike[own.shape, stages.structures[index]].append(index)
    for (shape, _), tensors in alike.items():
        parts = -(-len(tensors) // max(1, _MOST_IN_A_STACK // _spacing(shape)))
        yield from (tensors[first::parts] for first in range(parts))


def _product(a: Array, b: Array, into: Array | None = None, scale: float = 1) -> Array:
    """It ignores the batch, so that `minimize`, whose stacks are smaller, gets the same bits."""
    backend = backend_of(a)
    result = empty(backend, (*a.shape[:2], b.shape[2])) if into is None else tensor_of(into)
    op = Matmul(scale, rounding=mode.autocast, ignores_batch=True)
    backend.launch(op, [result], [tensor_of(a), tensor_of(b)])
    return wrap(result)


def _square(x: Array) -> Array:
    """XXᵀ, which on the CPU takes half the time of another product."""
    return _product(x, x.swapaxes(1, 2))


def _factor(gram: Array, s: Any, diagonal: Array, steps: int) -> Array:
    """What these steps multiply X by. It follows from XXᵀ alone, which may be much smaller."""

    def polynomial() -> Array:
        return apply(MULTIPLY_ADD, _square(gram), s.c, apply(MULTIPLY_ADD, gram, s.b, diagonal))

    total = latest = polynomial()
    for _ in range(1, steps):
        gram = _product(_square(latest), gram)
        total = _product(latest := polynomial(), total)
    return total


def _is_in(x: Array, stack: Array) -> bool:
    return tensor_of(x).storage is tensor_of(stack).storage


def _diagonal(numbers: Array, size: int) -> Array:
    """Each number times the identity."""
    stack = backend_of(numbers).zeros((len(numbers), size, size))
    store(
        stack.at(strided((len(numbers), 1, size), (size * size, 0, size + 1), 0, FLOAT32)), numbers
    )
    return wrap(stack)


def _orthogonalize(stack: Array, scalars: MuonScalars, steps: int, scale: float) -> None:
    """In place, by Newton and Schulz's iteration. Each scalar has a number for each matrix."""
    s, (_, rows, columns) = cast(Any, scalars), stack.shape
    norms = maximum(square_root(apply(MULTIPLY, stack, stack, over=(1, 2))), s.epsilon)
    run(Elementwise(DIVIDE, scale=1 if steps else scale), tensor_of(stack), stack, norms)
    x, diagonal, is_tall = stack, _diagonal(s.a, min(rows, columns)), rows > columns
    is_oblong = max(rows, columns) >= 2 * min(rows, columns)
    at_once = _MOST_STEPS_ON_A_GRAM if is_oblong and mode.autocast is None else 1
    for left in range(steps, 0, -at_once):
        factor = _factor(
            _square(x.swapaxes(1, 2) if is_tall else x), s, diagonal, min(left, at_once)
        )
        into = None if _is_in(x, stack) else stack
        x = _product(*(x, factor) if is_tall else (factor, x), into, 1 if left > at_once else scale)
        del factor
    if not _is_in(x, stack):
        backend_of(x).copy(tensor_of(x), tensor_of(stack))


def _scalars_of(stages: Stages, tensors: list[int]) -> MuonScalars:
    rows_of, rows = stages.rows_of, [stages.flags[i].row for i in tensors]

    def supply(argument: object) -> list[float]:
        every = rows_of(argument)
        return [x for field in zip(*(every[row][1] for row in rows), strict=True) for x in field]

    shape = len(MuonScalars._fields), len(tensors), 1, 1
    return MuonScalars(*cast(Any, wrap(stages.backend.fed(shape, FLOAT32, supply))))


def _scale(shape: Shape, adjustment: str | None) -> float:
    if adjustment == "match_rms_adamw":
        return 0.2 * sqrt(max(shape))
    return sqrt(max(1, shape[0] / shape[1]))


def _launch(stages: Stages, columns: Columns) -> None:
    momentum = stages.derived_table(MUON_MOMENTUM, _momentum)
    moving = stages.derived_table(SGD, _moving)

    def update(tensors: list[int]) -> None:
        gradients, masks, weights, averages, *states = picked(columns, tensors)
        steps, adjustment = stages.structures[tensors[0]]
        shape, size, off = weights[0].shape, len(tensors), [None] * len(tensors)
        spacing = _spacing(shape)
        memory = stages.backend.zeros((size, spacing))
        matrices = [as_operand(memory.at(dense(shape, FLOAT32, i * spacing))) for i in range(size)]
        stack = wrap(memory.at(strided((size, *shape), (spacing, shape[1], 1), 0, FLOAT32)))

        stages.apply(MUON_MOMENTUM, momentum, tensors, [gradients, masks, matrices, off, *states])
        _orthogonalize(stack, _scalars_of(stages, tensors), steps, _scale(shape, adjustment))
        own = [matrices, masks, weights, averages, off]
        stages.apply(SGD, moving, tensors, own, on_gradients=False)

    for tensors in _stacks(stages, columns[WEIGHTS]):
        update(tensors)


MUON = Composite(
    MuonScalars,
    _launch,
    ("signed",),
    only_matrices=True,
    decouples_decay=True,
    structure=("ns_steps", "adjust_lr_fn"),
)


def muon_update(
    self: DirectCalls,
    weights: AnyArray,
    gradients: AnyArray,
    momentum_buffer: AnyArray,
    learning_rate: float = 1e-3,
    momentum: float = 0.95,
    nesterov: bool = True,
    epsilon: float = 1e-7,
    *,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    weight_decay: float = 0.1,
    clear_grad: bool = False,
) -> Any:
    """One step of Muon, for a matrix. Returns the weights and the buffer."""
    scalars = muon_scalars(
        checked_rate(learning_rate),
        up_to_one("momentum", momentum),
        flag("nesterov", nesterov),
        several("ns_coefficients", ns_coefficients, (finite, finite, finite)),
        non_negative("epsilon", epsilon),
    )
    structure = (
        iterations("ns_steps", ns_steps),
        rate_adjustment("adjust_lr_fn", adjust_lr_fn),
    )
    states = dict(momentum_buffer=momentum_buffer)
    row = with_decay(weight_decay, scalars.lr, True), scalars
    return self._update(MUON, weights, gradients, states, row, clear_grad, structure=structure)
