"""The contract between the two backends and everything built on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from ._dtypes import DType, HostArray

Shape = tuple[int, ...]
DeviceKind = Literal["discrete", "integrated", "virtual", "software"]

# An ndarray, or the backend's own handle to a tensor. Both have shape, dtype, size and nbytes.
Memory = Any


@dataclass(frozen=True)
class DeviceInfo:
    """A Vulkan device. `memory` is the size of its largest heap, in bytes."""

    index: int
    name: str
    kind: DeviceKind
    memory: int
    driver: str


@dataclass(frozen=True)
class Stats:
    """Totals since the device was opened, and the bytes allocated now."""

    submits: int = 0
    dispatches: int = 0
    bytes_uploaded: int = 0
    bytes_downloaded: int = 0
    bytes_allocated: int = 0


class Rule(NamedTuple):
    """An elementwise update: a shipped shader and its twin in Python.

    `function(scalars, weights, gradient, *states)` returns the weights and the states. It may
    change those in place, but not the gradient. A state that is switched off is None.
    """

    shader: str
    scalars: Any  # a NamedTuple with the fields of the shader's `struct Scalars`
    function: Callable[..., tuple[Any, ...]]


class Shared(NamedTuple):
    """The scalars of the code around every rule, as in shaders/include/table.glsl."""

    gradient_factor: float = 1.0
    l2: float = 0.0
    shrink: float = 1.0


# The scalars for one step of the tensors that have the same settings and step count.
Row = tuple[Shared, tuple[float, ...]]


class Operands(NamedTuple):
    """The tensors of an update. Each list has one entry for each tensor."""

    weights: Sequence[Memory]
    gradients: Sequence[Memory]
    states: Sequence[Sequence[Memory | None]]  # one list for each of the rule's states


class Treatment(NamedTuple):
    """What is done to one tensor, as far as it stays the same from step to step."""

    row: int
    clear_gradient: bool = False


class Update(Protocol):
    """One rule over many tensors, prepared once and run for every step.

    It keeps no operand alive. Each run takes host arrays of the shapes and types that it was
    prepared with, and device tensors at the same addresses.
    """

    def run(self, operands: Operands, rows: Sequence[Row]) -> None: ...


class Backend(Protocol):
    name: Literal["vulkan", "cpu"]

    @property
    def info(self) -> DeviceInfo | None: ...

    def owns(self, memory: Memory) -> bool: ...

    def upload(self, values: HostArray) -> Memory: ...

    def zeros(self, tensors: Sequence[tuple[Shape, DType]]) -> list[Memory]:
        """Allocate several tensors side by side, or none of them."""

    def clone(self, memory: Memory, /) -> Memory: ...

    def clear(self, memory: Memory) -> None: ...

    def write(self, memory: Memory, values: HostArray) -> None: ...

    def read(self, memory: Memory) -> HostArray: ...

    def prepare(
        self, rule: Rule, operands: Operands, treatments: Sequence[Treatment]
    ) -> Update: ...

    def synchronize(self) -> None: ...

    def release_spare_memory(self) -> None: ...

    def stats(self) -> Stats: ...
