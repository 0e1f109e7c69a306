"""State in low precision. _numerics/formats.py explains the codes."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._array import Array
from .._backend import SCALED_BLOCK, Shape, StateKind
from .._checks import values_to_write
from .._compute import Compute
from .._dtypes import FLOAT32, INT32, DType, HostArray
from .._numerics.blocks import PART_ELEMENTS, in_whole_blocks
from .._numerics.formats import HALFWAY
from .._numerics.storage import pack, unpacked

STATE_DTYPES = ("float32", "bfloat16", "int8")
# The types that hold each format's codes. NumPy has no bfloat16 of its own.
CODES: dict[str, DType] = {
    "bfloat16": np.dtype(np.int16),
    "int8": np.dtype(np.int8),
    "uint8": np.dtype(np.uint8),
}
SCALES = "scales"
# Biases and norms' weights take little memory, and suffer most from rounding.
_LEAST_QUANTIZED = 4096


def storage_dtype(kind: StateKind, state_dtype: str, shape: Shape, full: DType) -> DType:
    if kind == "exact" or state_dtype == "float32":
        return full
    if state_dtype == "int8" and prod(shape) < _LEAST_QUANTIZED:
        return full
    return CODES["uint8" if (state_dtype, kind) == ("int8", "positive") else state_dtype]


def scales_shape(shape: Shape) -> Shape:
    return (-(-prod(shape) // SCALED_BLOCK),)


class Packed:
    """An optimizer's state in bfloat16 or 8 bits. It reads and writes as float32."""

    dtype = FLOAT32

    def __init__(self, codes: Array, scales: Array | None) -> None:
        self._codes, self._scales = codes, scales

    @property
    def shape(self) -> Shape:
        return self._codes.shape

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in stored_arrays(self).values())

    def numpy(self) -> HostArray:
        values = np.empty(prod(self.shape), FLOAT32)
        for start, part in self._parts():
            values[start : start + len(part)] = part
        return values.reshape(self.shape)

    def write(self, values: ArrayLike) -> None:
        """Replace the contents with the nearest that can be stored."""
        array = values_to_write(values, self.shape)
        flat, size = np.broadcast_to(array, self.shape).flat, prod(self.shape)
        self._write_parts(flat[i : i + PART_ELEMENTS] for i in range(0, size, PART_ELEMENTS))

    def _parts(self) -> Iterator[tuple[int, HostArray]]:
        scales = None if self._scales is None else self._scales.numpy()
        return ((start, unpacked(codes, scales, start)) for start, codes in self._codes._parts())

    def _write_parts(self, parts: Iterable[HostArray]) -> None:
        scales = None if self._scales is None else np.zeros(self._scales.shape, INT32)

        def packed() -> Iterator[HostArray]:
            for start, values in in_whole_blocks(parts, FLOAT32):
                codes = np.empty(len(values), self._codes.dtype)
                pack(values, codes, scales, start, HALFWAY)
                yield codes

        self._codes._write_parts(packed())
        if self._scales is not None and scales is not None:
            self._scales.write(scales)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return self.numpy().astype(dtype or FLOAT32, copy=False)

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, format={next(iter(stored_arrays(self)))[1:]!r})"


StateArray = Array | Packed


def codes_and_scales(state: StateArray) -> tuple[Array, Array | None]:
    return (state._codes, state._scales) if isinstance(state, Packed) else (state, None)


def stored_arrays(state: StateArray) -> dict[str, Array]:
    """By what a checkpoint adds to the state's name."""
    if not isinstance(state, Packed):
        return {"": state}
    name = next(name for name, dtype in CODES.items() if dtype == state._codes.dtype)
    scales = {} if state._scales is None else {f".{SCALES}": state._scales}
    return {f".{name}": state._codes, **scales}


def zeroed_states(compute: Compute, forms: Sequence[tuple[Shape, DType]]) -> list[StateArray]:
    """Allocated together, so that they share blocks and one dispatch reaches them all."""
    scaled = [shape for shape, dtype in forms if dtype.kind in "iu" and dtype.itemsize == 1]
    memories = compute._backend.zeros([*forms, *((scales_shape(s), INT32) for s in scaled)])
    arrays = [Array(compute, memory) for memory in memories]
    scales = iter(arrays[len(forms) :])
    return [
        Packed(array, next(scales) if dtype.itemsize == 1 else None)
        if dtype.kind in "iu"
        else array
        for array, (_, dtype) in zip(arrays, forms, strict=False)
    ]
