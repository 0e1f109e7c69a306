"""The kernels for matrix products, shaders/matmul-*.comp, and which products each can take."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base.tensor import Shape
from .plan import workgroup_size
from .tuning import Candidate, Trial

if TYPE_CHECKING:
    from .._vulkan.description import Description

# By VkDriverId. AMD's own drivers and Intel's offer cooperative matrices on chips that emulate
# them, or get them wrong. There they are used only if tuning finds them faster.
_RADV, _NVIDIA, _NVK = 3, 4, 24
_GOOD_AT_MATRICES = _RADV, _NVIDIA, _NVK
# Those of AMD, Intel, Qualcomm and Apple have too few registers for the largest tile to pay.
_GOOD_AT_LARGE_TILES = _NVIDIA, _NVK


class Tiling(NamedTuple):
    shader: str
    workgroup_size: int
    height: int  # of a workgroup's tile of the result
    width: int
    depth: int  # of one step along the inner axis
    blocks: tuple[int, int]  # down and across, that an invocation or a subgroup sums
    constants: tuple[int, ...]  # the shader's own
    by_address: bool = False
    # Older lavapipes end an invocation's loops after 65,535 turns. Shorter sums also round less.
    longest_inner: int = 4096

    def tiles(self, shape: Shape) -> int:
        return prod(shape[:-3]) * -(-shape[-3] // self.height) * -(-shape[-2] // self.width)


AS_FLOAT32 = Tiling("", 0, 0, 0, 0, (0, 0), ())  # leaves a product to the other choices
Candidates = dict[str, Candidate[Tiling]]


def _for_gpus(
    description: Description, across: int, blocks: tuple[int, int], depth: int = 16
) -> Candidates:
    """Its strips are padded if there is room."""
    size = workgroup_size(description)
    down = size // across * blocks[0]
    padding = int((down + across * blocks[1] + 1) * depth <= 1024)
    height, width = 4 * down, 4 * across * blocks[1]
    kernel = Tiling("matmul-gpu", size, height, width, depth, blocks, (across, depth, padding))
    return {f"{height}x{width}x{depth}": Candidate(kernel)}


def _lanes(d: Description) -> int:
    """In a software driver a workgroup is one vector of the processor."""
    return max(8, d.info.subgroup_size)


def _for_software(d: Description, rows: int) -> Candidates:
    kernel = Tiling("matmul-software", _lanes(d), rows, 64 * _lanes(d), 4, (rows // 4, 16), ())
    return {f"{rows} rows": Candidate(kernel)}


def _by_address(d: Description, rows: int, across: int, trials: Any, tiles: int = 1) -> Candidates:
    if not d.has("bufferDeviceAddress") or d.limits.push_bytes < 168:
        return {}
    size, blocks = 1 if rows == 1 else _lanes(d), (-(-rows // 4), across)
    tile = tiles * rows, 4 * size * across, 4
    constants = min(4, rows), tiles
    shader = "matmul-software-addresses" + "-wide" * d.has("shaderInt64")
    kernel = Tiling(shader, size, *tile, blocks, constants, True, 2**14)
    return {f"{kernel.height}x{kernel.width} by address": Candidate(kernel, trials)}


def _in_teams(d: Description, team: int) -> Candidates:
    kernel = Tiling(
        "matmul-thin", workgroup_size(d), 4, 4 * workgroup_size(d) // team, 4, (1, 1), (team,)
    )
    return {f"teams of {team}": Candidate(kernel)}


def trials_of(rows: int, columns: int, dtype: Any = np.float32) -> Callable[[], Iterator[Trial]]:
    """A linear layer's three layouts, which compile to different loads, and ragged edges."""

    def trials() -> Iterator[Trial]:
        rng = np.random.default_rng(0)
        for orders, ragged in [("CF", 0), ("CC", 0), ("FC", 0), ("CC", 1)]:
            inner, n = 64 + 7 * ragged, columns - ragged
            shapes = (rows, inner), (inner, n), n, (rows, n)
            a, b, *terms = (rng.standard_normal(shape, np.float32) for shape in shapes)
            factors = [x.astype(dtype, order) for x, order in zip((a, b), orders, strict=True)]  # type: ignore[call-overload]
            yield Trial((rows, n), factors + terms * (orders == "CF"))

    return trials


def for_large(d: Description) -> Candidates:
    if d.info.kind == "software":
        trials = trials_of(36, 68)
        return (
            _by_address(d, 32, 2, trials, tiles=4)
            | _by_address(d, 64, 2, trials)
            | _for_software(d, 16)
        )
    largest = _for_gpus(d, 16, (2, 2)) | _for_gpus(d, 16, (2, 2), 8)
    others = _for_gpus(d, 16, (2, 1)) | _for_gpus(d, 16, (1, 1))
    return largest | others if d.driver_id in _GOOD_AT_LARGE_TILES else others | largest


def for_small(d: Description) -> Candidates:
    if d.info.kind == "software":
        return _for_software(d, 4) | _for_software(d, 16)
    return _for_gpus(d, 16, (1, 1)) | _for_gpus(d, 16, (1, 1), 8)


def for_narrow(d: Description) -> Candidates:
    if d.info.kind == "software":
        return _by_address(d, 32, 1, trials_of(36, 20)) | _for_software(d, 16)
    return _for_gpus(d, 8, (1, 1)) | _in_teams(d, 32) | _for_gpus(d, 16, (1, 1))


def for_few_rows(d: Description) -> Candidates:
    if d.info.kind == "software":
        return _by_address(d, 1, 16, trials_of(1, 68)) | _for_software(d, 4)
    return _in_teams(d, 32) | _in_teams(d, 64) | _in_teams(d, 16)


def _cooperative(d: Description) -> Candidates:
    """A subgroup sums some matrices of the device's own size."""
    sizes = [s.m for s in d.info.matrix_shapes if s == (s.m, s.m, s.m, "float16", "float32")]
    if not sizes or not d.has("shaderFloat16") or d.limits.shared_bytes < 2**15:
        return {}
    n, lanes, found = max(sizes), d.info.subgroup_size, Candidates()
    if d.info.kind == "software" and lanes != n:  # With wider vectors, lavapipe crashes on them.
        return {}
    for subgroups, blocks in [((2, 4), (4, 2)), ((2, 2), (4, 4)), ((2, 2), (2, 2))]:
        size = prod(subgroups) * lanes
        height, width = (n * count * own for count, own in zip(subgroups, blocks, strict=True))
        # A lane's sums have to fit in its registers, and its share of a strip in two blocks.
        if (
            n <= 16
            and size <= 256
            and prod(blocks) * n * n <= 64 * lanes
            and max(height, width) <= size
        ):
            kernel = Tiling("matmul-cooperative", size, height, width, 32, blocks, (n, *subgroups))
            trials = trials_of(132, 136, np.float16)
            found[f"cooperative {height}x{width} by {size}"] = Candidate(kernel, trials)
    return found


def for_float16(d: Description) -> Candidates:
    cooperative, plain = _cooperative(d), {"as float32": Candidate(AS_FLOAT32)}
    return cooperative | plain if d.driver_id in _GOOD_AT_MATRICES else plain | cooperative
