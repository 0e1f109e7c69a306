"""What an update is told: its rule, its hyperparameters, its flags and its operands."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any, Literal, NamedTuple

SCALED_BLOCK = 256  # This many elements of an 8-bit state share a scale.
# What a rule's state may be stored as: any number, one that is never negative, or only float32.
StateKind = Literal["signed", "positive", "exact"]
# A rule is written with augmented assignments, so that it works in place on a block of an array
# and just as well on a single number. Its scalars are derived in float64.
Values = Any  # a block, a number, or None for a state that is switched off
Results = tuple[Values, ...]


class Rule(NamedTuple):
    """An elementwise update: a shader and its twin in Python.

    `function(scalars, weights, gradient, *states)` returns the weights and the states. It may
    change those in place, but not the gradient. A state that is switched off is None.
    A user's rule has its `source`, and may lack the twin.

    A whole-tensor rule has a `step_size(scalars, w_size, u_size)`, which takes root mean squares
    over a tensor. Its function leaves the weights alone, and returns a direction u in their place.
    If it is `factored`, its first two states have a number for each row and for each column of a
    stack of matrices, and are only read.
    """

    shader: str
    scalars: Any  # a NamedTuple with the fields of the shader's `struct Scalars`
    function: Callable[..., Any] | None
    states: tuple[StateKind, ...]
    source: str | None = None
    step_size: Callable[[Any, float, float], float] | None = None
    factored: bool = False
    decouples_decay: bool = False  # Weight decay always shrinks the weights, as in AdamW.


class CommonScalars(NamedTuple):
    """Those of the code around every rule, as in shaders/include/update.glsl."""

    gradient_factor: float = 1.0
    l2: float = 0.0
    shrink: float = 1.0
    root_max_norm: float = inf  # Limits on norms are given as their square roots.
    root_max_tensor_norm: float = inf
    max_value: float = inf
    average_rate: float = 0.0
    start_average: float = 0.0  # if not 0, from the weights before this step
    step: float = 0.0  # the counter of the random numbers, below 2²⁴


COMMON_SCALARS = len(CommonScalars._fields)
# For one step of the tensors that have the same settings and step count: a row of a table.
Hyperparameters = tuple[CommonScalars, tuple[float, ...]]

# The operands of an update, with one entry in each column for each tensor: the gradients, the
# masks, the weights, the averages, each of the rule's states and then, if any tensor has them, each
# state's scales. An entry is a Tensor, a NumPy array, or None for what is switched off. A state of
# int16 holds bfloat16, and one of 8 bits holds codes.
Columns = Sequence[Sequence[Any]]
GRADIENTS, MASKS, WEIGHTS, AVERAGES, STATES = range(5)
MOST_STATES = 3


def one_tensor(
    gradient: Any, weights: Any, *states: Any, mask: Any = None, average: Any = None
) -> Columns:
    return [[operand] for operand in (gradient, mask, weights, average, *states)]


def has_factors(rule: Rule, operands: Sequence[Any]) -> bool:
    """Of one tensor."""
    return rule.factored and operands[STATES + 1] is not None


def as_matrices(shape: Sequence[int]) -> tuple[int, int, int]:
    """Their number, height and width."""
    return prod(shape[:-2]), shape[-2], shape[-1]


class TensorFlags(NamedTuple):
    """What is done to one tensor, as far as it stays the same from step to step."""

    row: int  # of the hyperparameters
    clear_gradient: bool = False
    stochastic: bool = False  # the rounding of 16-bit weights. That of states always is.
    noise: int = 0  # where its random numbers start, in blocks and below 2³¹


class Clipping(NamedTuple):
    """The limits and checks on the gradients that any tensor of an update has."""

    clip_norm: bool = False
    clip_tensor_norm: bool = False
    clip_value: bool = False
    skip_nonfinite: bool = False
    bare_norms: bool = False  # Clipping divides by the norm itself, without torch's 1e-6.

    @property
    def needs_norms(self) -> bool:
        return self.clip_norm or self.clip_tensor_norm or self.skip_nonfinite
