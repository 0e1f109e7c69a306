"""The kernels for matrix products, shaders/matmul-*.comp, and which products each can take."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base.dtypes import FLOAT32, NF4, PACKED_NF4, named_type
from .._base.tensor import Shape, strided
from .matrix_units import INTEL_DRIVERS, MatrixUnits, in_order, units_for
from .nf4 import Quantized, quantize
from .plan import workgroup_size
from .tuning import Candidate, Trial

if TYPE_CHECKING:
    from .._vulkan.description import Description

# By VkDriverId, NVIDIA's and NVK. The chips of AMD, Intel, Qualcomm and Apple have too few
# registers for the largest tile to pay.
_GOOD_AT_LARGE_TILES = 4, 24
# Older lavapipes end an invocation's loops after 65,535 turns. Shorter sums also round less.
_LONGEST_INNER = 2**14
_MOST_STAGED_SUMS = 5120  # what `staged` holds, in shaders/include/cooperative.glsl


class Tiling(NamedTuple):
    shader: str
    workgroup_size: int
    height: int  # of a workgroup's tile of the result
    width: int
    depth: int  # of one step along the inner axis
    blocks: tuple[int, int]  # down and across, that an invocation or a subgroup sums
    constants: tuple[int, ...]  # the shader's own
    by_address: bool = False
    longest_inner: int = _LONGEST_INNER
    has_layers: bool = False  # of subgroups, which split the inner axis among them

    @property
    def is_on_units(self) -> bool:
        return "cooperative" in self.shader

    def tiles(self, shape: Shape) -> int:
        return prod(shape[:-3]) * -(-shape[-3] // self.height) * -(-shape[-2] // self.width)


AS_FLOAT32 = Tiling("", 0, 0, 0, 0, (0, 0), ())  # leaves a product to the choices for float32
Candidates = dict[str, Candidate[Tiling]]
_OR_AS_FLOAT32 = {"as float32": Candidate(AS_FLOAT32)}


def _for_gpus(
    description: Description, across: int, blocks: tuple[int, int], depth: int = 16, size: int = 0
) -> Candidates:
    """One tiling of matmul-gpu.comp. Its strips in shared memory are padded if there is room."""
    size = size or workgroup_size(description)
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
    return {f"{rows} rows": Candidate(kernel._replace(longest_inner=4096))}


def _has_addresses(d: Description) -> bool:
    return d.has("bufferDeviceAddress") and d.limits.push_bytes >= 184


def _by_address(d: Description, rows: int, across: int, trials: Any, tiles: int = 1) -> Candidates:
    if not _has_addresses(d):
        return {}
    size, blocks = 1 if rows == 1 else _lanes(d), (-(-rows // 4), across)
    tile = tiles * rows, 4 * size * across, 4
    constants = min(4, rows), tiles
    shader = "matmul-software-addresses" + ("-wide" if d.has("shaderInt64") else "")
    kernel = Tiling(shader, size, *tile, blocks, constants, True)
    return {f"{kernel.height}x{kernel.width} by address": Candidate(kernel, trials)}


def _in_teams(d: Description, team: int) -> Candidates:
    size = workgroup_size(d)
    kernel = Tiling("matmul-thin", size, 4, 4 * size // team, 4, (1, 1), (team,))
    return {f"teams of {team}": Candidate(kernel)}


def trials_of(
    rows: int, columns: int, dtype: Any = np.float32, inner: int = 64
) -> Callable[[Any], Iterator[Trial]]:
    """A linear layer's three layouts, which compile to different loads, and ragged edges.

    For 16 bits, the forward one also has LoRA's pair to round. Two more have nf4 weights, forward
    and backward, and 16-bit results.
    """

    def trials(op: Any) -> Iterator[Trial]:
        rng, type_ = np.random.default_rng(0), named_type(dtype)
        op = op._replace(rounding=None if type_ is FLOAT32 else type_)

        def trial(*inputs: Any, into: Any = np.float32) -> Trial:
            op.on_cpu([expected := np.empty((rows, n), into)], inputs)
            return Trial(op, inputs, [expected], 1e-4 if into is np.float32 else 1e-2)

        for orders, ragged in [("CC", 1), ("CC", 0), ("FC", 0), ("CF", 0)]:
            k, n = inner + 7 * ragged, columns - ragged
            shapes = (rows, k), (k, n), n, (rows, 8), (8, n), (rows, n)
            a, b, bias, *low, residual = (rng.standard_normal(x, np.float32) for x in shapes)
            a, b = a.astype(type_.dtype, orders[0]), b.astype(type_.dtype, orders[1])  # type: ignore[call-overload]
            terms = bias, *(low if op.rounding else (None, None)), residual
            yield trial(a, b, *(terms if orders == "CF" else ()))
        for stored, strides, nf4 in [(b.T, (1, k), NF4), (b, (n, 1), PACKED_NF4)]:
            if op.rounding:
                weight = Quantized(quantize(stored, nf4), strided(b.shape, strides, 0, nf4))
                yield trial(a, weight, into=type_.dtype)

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


def for_short(d: Description) -> Candidates:
    if d.info.kind == "software":
        return _by_address(d, 16, 2, trials_of(13, 68)) | _for_software(d, 16)
    return _for_gpus(d, 16, (1, 1), size=64) | _for_gpus(d, 16, (1, 1), size=128) | _in_teams(d, 32)


def for_narrow(d: Description) -> Candidates:
    if d.info.kind == "software":
        return _by_address(d, 32, 1, trials_of(36, 20)) | _for_software(d, 16)
    return _for_gpus(d, 8, (1, 1)) | _in_teams(d, 32) | _for_gpus(d, 16, (1, 1))


def for_few_rows(d: Description) -> Candidates:
    if d.info.kind == "software":
        return _by_address(d, 1, 16, trials_of(1, 68)) | _for_software(d, 4)
    return _in_teams(d, 32) | _in_teams(d, 64) | _in_teams(d, 16)


def for_one_row(d: Description) -> Candidates:
    if d.info.kind != "software" or not _has_addresses(d) or d.info.subgroup_size < 8:
        return _OR_AS_FLOAT32
    kernel = Tiling("matmul-software-addresses-row", 8, 1, 32, 16, (1, 8), (), by_address=True)
    return {"in lanes": Candidate(kernel, trials_of(1, 68))} | _OR_AS_FLOAT32


def for_few_rows_of_nf4(d: Description) -> Candidates:
    size, found = workgroup_size(d), Candidates()
    for team in [8] if d.info.kind == "software" else [32, 64, 16]:
        kernel = Tiling("matmul-nf4", size, 1, 4 * size // team, 4, (1, 1), (team,))
        found[f"nf4 in teams of {team}"] = Candidate(kernel._replace(longest_inner=2**16))
    # A software driver's table is slower than its selections, which take eight lanes at once.
    return _OR_AS_FLOAT32 | found if d.info.kind == "software" else found | _OR_AS_FLOAT32


def _on_units(units: MatrixUnits, size: int, side: int, in_a_layer: int, trials: Any) -> Candidates:
    """Square tiles, each of which this many subgroups share. Further subgroups make layers."""
    down = 2 ** ((in_a_layer.bit_length() - 1) // 2)
    across = in_a_layer // down
    blocks = side // down // units.m, side // across // units.n
    depth = 32 if in_a_layer * units.lanes == size else 16 * size // side
    # A lane's sums have to fit in its registers, and its share of a strip in one block.
    fits = (
        0 < prod(blocks) <= 16 and blocks[1] <= 4 and side * side <= 64 * in_a_layer * units.lanes
    )
    layers = size // units.lanes // in_a_layer
    if not fits or side * depth > 16 * size or depth < units.k * layers:
        return {}
    if size // units.lanes * units.m * units.n > _MOST_STAGED_SUMS:
        return {}
    shader = f"matmul-cooperative-{units.variant}"
    constants = down, across, *units.constants, depth
    kernel = Tiling(
        shader,
        size,
        side,
        side,
        depth,
        blocks,
        constants,
        longest_inner=2**18,
        has_layers=layers > 1,
    )
    return {f"{units.label} {side}x{side} by {size}": Candidate(kernel, trials)}


def for_16_bits(dtype: str, d: Description) -> Candidates:
    found, most = Candidates(), min(d.limits.invocations, d.limits.workgroup_size[0])
    if units := units_for(d, dtype):
        trials = trials_of(132, 136, dtype)
        # Intel's lanes have half the registers of the others'.
        sizes = (512, 256) if d.driver_id in INTEL_DRIVERS else (256, 512)
        for size, side in [*((size, 128) for size in sizes), (4 * units.lanes, 64), (256, 64)]:
            if size <= most:
                found |= _on_units(units, size, side, size // units.lanes, trials)
    return in_order(d, found, _OR_AS_FLOAT32)


def for_narrow_16_bits(dtype: str, d: Description) -> Candidates:
    found = Candidates()
    if units := units_for(d, dtype):
        trials = trials_of(132, 20, dtype, inner=480)  # Its strips are up to 256 deep.
        found = _on_units(units, 256, 16, 1, trials) | _on_units(units, 256, 32, 2, trials)
    return in_order(d, found, _OR_AS_FLOAT32)
