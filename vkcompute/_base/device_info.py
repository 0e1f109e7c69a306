"""What a device reports, as plain data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

DeviceKind = Literal["discrete", "integrated", "virtual", "software"]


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
    """Totals since the device was opened, the bytes allocated now, and the most that were.

    `Compute.reset_peak` starts `peak_bytes` anew.
    """

    submits: int = 0
    dispatches: int = 0
    bytes_uploaded: int = 0
    bytes_downloaded: int = 0
    bytes_allocated: int = 0
    peak_bytes: int = 0


class KernelTime(NamedTuple):
    """One kernel's share of a profile."""

    dispatches: int
    seconds: float
