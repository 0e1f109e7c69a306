"""Array maths on one Vulkan device: each module plans the dispatches of one family of shaders."""

from typing import TYPE_CHECKING

from ..._backend import Shape
from ..._maths import Formula, Input, Strided
from ..device import exclusive
from ..pools import Storage
from . import elementwise, matmul, rows
from .launcher import Launcher

if TYPE_CHECKING:
    from ..backend import VulkanBackend


class VulkanMaths:
    def __init__(self, backend: "VulkanBackend") -> None:
        self.device = backend.device
        self.launcher = Launcher(backend)

    @exclusive
    def apply(self, formula: Formula, shape: Shape, target: Strided, *inputs: Input) -> None:
        elementwise.apply(self.launcher, formula, shape, (target, *inputs))

    @exclusive
    def matmul(
        self, shape: Shape, scale: float, target: Strided, a: Strided, b: Strided, *bias: Strided
    ) -> None:
        matmul.multiply(self.launcher, shape, scale, (target, a, b, *bias))

    @exclusive
    def gather(self, target: Storage, table: Storage, indices: Storage) -> None:
        rows.gather(self.launcher, target, table, indices)

    @exclusive
    def scatter_add(self, table: Storage, terms: Storage, indices: Storage, /) -> None:
        rows.scatter_add(self.launcher, table, terms, indices)

    @exclusive
    def cross_entropy(
        self, target: Storage, logits: Storage, labels: Storage, factors: Storage | None
    ) -> None:
        rows.cross_entropy(self.launcher, target, logits, labels, factors)
