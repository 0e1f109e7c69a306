"""The contract for array maths: the few loops from which `ops` builds everything."""

from collections.abc import Sequence
from enum import IntEnum, auto
from functools import lru_cache
from operator import mul
from typing import NamedTuple, Protocol

import numpy as np

from ._backend import Memory, Shape
from ._dtypes import HostArray


class Function(IntEnum):
    """Of up to three inputs, in the order of shaders/include/functions.glsl."""

    # These work on integers too.
    COPY = 0
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    NEGATIVE = auto()
    ABS = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    WHERE = auto()
    IS_PEAK = auto()
    # On integers alone.
    RANDOM_BELOW = auto()
    # On floats alone.
    DIVIDE = auto()
    POWER = auto()
    SIGN = auto()
    EXP = auto()
    LOG = auto()
    SQRT = auto()
    SIN = auto()
    COS = auto()
    TANH = auto()
    SIGMOID = auto()
    RELU = auto()
    GELU = auto()
    GELU_TANH = auto()
    TANH_GRADIENT = auto()
    SIGMOID_GRADIENT = auto()
    RELU_GRADIENT = auto()
    GELU_GRADIENT = auto()
    GELU_TANH_GRADIENT = auto()
    MULTIPLY_ADD = auto()
    DIFFERENCE_TIMES = auto()
    SQUARED_DIFFERENCE = auto()
    EXP_OF_DIFFERENCE_OVER = auto()
    DIFFERENCE_MINUS_LOG = auto()
    INVERSE_ROOT_OF_SUM = auto()


class Reduction(IntEnum):
    SUM = 0
    MAX = auto()
    MIN = auto()


class Formula(NamedTuple):
    """target = scale · reduction(function(inputs)), in int32 or else in float32.

    The scale applies only to a float32 target.
    """

    function: Function
    integers: bool = False
    reduction: Reduction = Reduction.SUM
    scale: float = 1.0


class Strided(NamedTuple):
    """A tensor as a loop sees it, counted in elements. No stride is negative.

    With None for its memory, the value of each element is its own position.
    """

    memory: Memory
    offset: int
    strides: Shape


Input = Strided | int | float

# The types that a formula can read, in the order of shaders/include/operands.glsl.
INPUT_TYPES = ("float32", "float16", "bfloat16", "int32", "int64", "uint8", "bool")


@lru_cache(maxsize=1024)
def row_major(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from the first to the last."""
    return 1 + sum(map(mul, shape, strides)) - sum(strides)


def strided_view(operand: Strided, shape: Shape) -> HostArray:
    """Of an operand in host memory."""
    memory, offset, strides = operand
    if memory is None:
        memory = np.arange(offset + reach(shape, strides), dtype=np.int32)
    size = memory.itemsize
    data = memory.reshape(-1).view(np.uint8)
    return np.ndarray(shape, memory.dtype, data, offset * size, [s * size for s in strides])


class Maths(Protocol):
    """No length is 0. Targets are float32 or int32, and what is not `Strided` is row-major."""

    def apply(self, formula: Formula, shape: Shape, target: Strided, *inputs: Input) -> None:
        """Reduces over the axes along which the target's stride is 0."""

    def matmul(
        self, shape: Shape, scale: float, target: Strided, a: Strided, b: Strided, *bias: Strided
    ) -> None:
        """target = scale · Σ a·b + bias. The axes are the batch's, then rows, columns and inner."""

    def gather(self, target: Memory, table: Memory, indices: Memory) -> None:
        """target[i] = table[indices[i]], for each index that is in range."""

    def scatter_add(self, table: Memory, rows: Memory, indices: Memory, /) -> None:
        """table[indices[i]] += rows[i], in order, for each index that is in range."""

    def cross_entropy(
        self, target: Memory, logits: Memory, labels: Memory, factors: Memory | None
    ) -> None:
        """Each row's loss or, with `factors`, its gradient times its factor.

        A row whose label is out of range gets zeros.
        """
