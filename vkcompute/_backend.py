"""The contract between the two backends and everything built on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from ._dtypes import DType, HostArray

if TYPE_CHECKING:
    from ._maths import Maths

Shape = tuple[int, ...]
DeviceKind = Literal["discrete", "integrated", "virtual", "software"]

# An ndarray, or the backend's own handle to a tensor. Both have shape, dtype, size and nbytes.
Memory = Any

# A partial read or write starts at a multiple of this many elements.
WRITE_ALIGNMENT = 256
# This many elements of an 8-bit state share a scale.
SCALED_BLOCK = 256

# What a rule's state may be stored as: any number, one that is never negative, or only float32.
StateKind = Literal["signed", "positive", "exact"]


class MatrixShape(NamedTuple):
    """A cooperative product of an m × k and a k × n matrix, and its element types."""

    m: int
    n: int
    k: int
    operands: str
    sums: str

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.operands} to {self.sums}"


@dataclass(frozen=True)
class DeviceInfo:
    """A Vulkan device.

    `memory` is the size of its own memory in bytes. `uuid` is the same under every driver of one
    GPU. `features` has Vulkan's names for the optional features that kernels may use.
    """

    index: int
    name: str
    kind: DeviceKind
    memory: int
    driver: str
    uuid: str = ""
    features: tuple[str, ...] = ()
    subgroup_size: int = 1
    matrix_shapes: tuple[MatrixShape, ...] = ()


@dataclass(frozen=True)
class Stats:
    """Totals since the device was opened, and the bytes allocated now."""

    submits: int = 0
    dispatches: int = 0
    bytes_uploaded: int = 0
    bytes_downloaded: int = 0
    bytes_allocated: int = 0


class KernelTime(NamedTuple):
    """One kernel's share of a profile."""

    dispatches: int
    seconds: float


class Rule(NamedTuple):
    """An elementwise update: a shader and its twin in Python.

    `function(scalars, weights, gradient, *states)` returns the weights and the states. It may
    change those in place, but not the gradient. A state that is switched off is None.
    A user's rule has its `source`, and may lack the twin.
    """

    shader: str
    scalars: Any  # a NamedTuple with the fields of the shader's `struct Scalars`
    function: Callable[..., Any] | None
    states: tuple[StateKind, ...]
    source: str | None = None


class Shared(NamedTuple):
    """The scalars of the code around every rule, as in shaders/include/update.glsl."""

    gradient_factor: float = 1.0
    l2: float = 0.0
    shrink: float = 1.0
    root_max_norm: float = inf  # Limits on norms are given as their square roots.
    root_max_tensor_norm: float = inf
    max_value: float = inf
    average_rate: float = 0.0
    start_average: float = 0.0  # if not 0, from the weights before this step
    step: float = 0.0  # the counter of the random numbers, below 2²⁴


# The scalars for one step of the tensors that have the same settings and step count.
Row = tuple[Shared, tuple[float, ...]]

# The tensors of an update, in columns with one entry for each: the gradients, the masks, the
# weights, the averages, each of the rule's states and then, if any tensor has them, each state's
# scales. What is switched off is None. A state of int16 holds bfloat16, and one of 8 bits, codes.
Operands = Sequence[Sequence[Memory]]
GRADIENTS, MASKS, WEIGHTS, AVERAGES, STATES = range(5)
MOST_STATES = 3


def one_tensor(
    gradient: Memory, weights: Memory, *states: Memory, mask: Memory = None, average: Memory = None
) -> Operands:
    return [[memory] for memory in (gradient, mask, weights, average, *states)]


class Treatment(NamedTuple):
    """What is done to one tensor, as far as it stays the same from step to step."""

    row: int
    clear_gradient: bool = False
    stochastic: bool = False  # the rounding of 16-bit weights. That of states always is.
    noise: int = 0  # where its random numbers start, in blocks and below 2³¹


class Guards(NamedTuple):
    """The checks and limits on the gradients that any tensor of an update has."""

    clip_norm: bool = False
    clip_tensor_norm: bool = False
    clip_value: bool = False
    skip_nonfinite: bool = False
    bare_norms: bool = False  # Clipping divides by the norm itself, without torch's 1e-6.

    @property
    def need_norms(self) -> bool:
        return self.clip_norm or self.clip_tensor_norm or self.skip_nonfinite


# Waits for the latest run, and gives the norm of all its gradients: NaN or inf if any is.
NormReader = Callable[[], float]


class Update(Protocol):
    """One rule over many tensors, prepared once and run for every step.

    It keeps no operand alive. Each run takes host arrays of the shapes and types that it was
    prepared with, and device tensors at the same addresses.
    """

    def run(self, operands: Operands, rows: Sequence[Row]) -> NormReader | None:
        """Returns a reader if the guards need norms."""


class Leader(NamedTuple):
    """An update that measures norms, and the place of a follower's first tensor among its own."""

    update: Update
    first: int


class CapturedUpdate(Protocol):
    def feed(self, rows: Sequence[Row], /) -> None:
        """Call before each replay."""

    def norm_reader(self) -> NormReader | None:
        """Call after each replay."""


class Capture(Protocol):
    """Takes the backend's work while it is on this thread's tape, and keeps its tensors alive."""

    def add_update(self, update: Update, operands: Operands) -> CapturedUpdate: ...

    def release(self, memories: Sequence[Memory], /) -> None:
        """The caller will see to it that tensors are at these addresses for each replay."""

    def uses(self, memory: Memory) -> bool: ...

    def writes_to(self, memory: Memory) -> bool: ...

    def replay(self, copies: Sequence[tuple[Memory, Memory]], /) -> None:
        """Submit the work, and after it these copies, each from a source to a target."""


class Backend(Protocol):
    name: Literal["vulkan", "cpu"]

    @property
    def maths(self) -> Maths: ...

    @property
    def info(self) -> DeviceInfo | None: ...

    def owns(self, memory: Memory) -> bool: ...

    def upload(self, values: HostArray) -> Memory: ...

    def empty(self, shape: Shape, dtype: DType) -> Memory: ...

    def reshaped(self, memory: Memory, shape: Shape) -> Memory:
        """Another handle on the same elements."""

    def zeros(self, tensors: Sequence[tuple[Shape, DType]]) -> list[Memory]:
        """Allocate several tensors side by side, or none of them."""

    def copy(self, source: Memory, target: Memory) -> None: ...

    def fill(self, memories: Sequence[Memory], value: float) -> None:
        """Any value but 0 needs float32, or the CPU."""

    def write(self, memory: Memory, values: HostArray, start: int = 0) -> None:
        """Write the values, in row-major order, from element `start` on."""

    def read(self, memory: Memory, start: int = 0, stop: int | None = None) -> HostArray:
        """A flat copy of these elements."""

    def host_view(self, memory: Memory) -> HostArray | None:
        """The flat elements where they lie, once the work on them is done. It keeps them alive."""

    def prepare(
        self,
        rule: Rule | None,
        operands: Operands,
        treatments: Sequence[Treatment],
        guards: Guards,
        leader: Leader | None = None,
    ) -> Update:
        """With no rule it only measures the norms. With a leader it uses the leader's."""

    def begin_capture(self) -> Capture | None:
        """None if the backend has nothing to gain from replays."""

    def synchronize(self) -> None: ...

    def release_spare_memory(self) -> None: ...

    def stats(self) -> Stats: ...
