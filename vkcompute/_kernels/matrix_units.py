"""What a device has for 16-bit products: matrix units, or else an instruction for dot products.

shaders/include/cooperative.glsl gives both one interface, for products and for attention.
"""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from .._vulkan.features import FLOAT16_DOT_PRODUCT, FLOAT16_ROUNDING

if TYPE_CHECKING:
    from .._vulkan.description import Description

_Candidate = TypeVar("_Candidate")
# By VkDriverId: AMD's own two, RADV, NVIDIA's, Intel's two, and NVK. Under any other driver,
# matrix units are used only if tuning finds them faster.
_KNOWN_DRIVERS = 1, 2, 3, 4, 5, 6, 24
INTEL_DRIVERS = 5, 6


class MatrixUnits(NamedTuple):
    """`lanes` invocations multiply a matrix of m × k by one of k × n."""

    variant: str  # the end of its shaders' names
    m: int
    n: int
    k: int
    lanes: int

    @property
    def label(self) -> str:
        return "dot products" if self.variant == "dot" else "cooperative"

    @property
    def constants(self) -> tuple[int, ...]:
        return self.m, self.n, self.k, self.lanes


def units_for(d: Description, dtype: str) -> MatrixUnits | None:
    """For factors of "float16" or "bfloat16", with float32 sums."""
    limits, lanes = d.limits, d.info.subgroup_size
    if limits.shared_bytes < 2**15 or min(limits.invocations, limits.workgroup_size[0]) < 256:
        return None
    if dtype == "float16" and not (d.has("shaderFloat16") and d.has(FLOAT16_ROUNDING)):
        return None
    shapes = [
        (m, n, k)
        for m, n, k, *types in d.info.matrix_shapes
        if types == [dtype, "float32"] and {m, n, k} <= {8, 16}
    ]
    # With wider vectors than its matrices, lavapipe crashes on them.
    if shapes and lanes in ((8,) if d.info.kind == "software" else (8, 16, 32, 64)):
        return MatrixUnits(dtype, *max(shapes, key=prod), lanes)
    has_dots = dtype == "float16" and d.has(FLOAT16_DOT_PRODUCT) and d.info.kind != "software"
    return MatrixUnits("dot", 16, 16, 8, 64) if has_dots else None


def in_order(
    d: Description, on_units: dict[str, _Candidate], others: dict[str, _Candidate]
) -> dict[str, _Candidate]:
    """Both sets of candidates. Those on matrix units come first where they are known to pay."""
    is_default = d.driver_id in _KNOWN_DRIVERS and not d.has_slow_matrices
    return on_units | others if is_default else others | on_units
