"""What an optimizer remembers of each parameter. _kernels/update/formats.py explains the codes."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._array.array import Array, read_parts, wrap, write_parts
from .._base.checks import finite, non_negative, up_to_one, values_to_write
from .._base.dtypes import FLOAT32, INT32, DType, HostArray, element_type
from .._base.slices import PART_ELEMENTS, in_whole_blocks
from .._base.tensor import Shape
from .._engine.backend import Backend
from .._kernels.update.formats import HALFWAY
from .._kernels.update.numpy_formats import pack, unpacked
from .._kernels.update.rule import SCALED_BLOCK, StateKind

AVERAGE = "average"  # the name of the weights' moving average among the states
Form = tuple[Shape, DType]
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

    dtype = FLOAT32.dtype

    def __init__(self, codes: Array, scales: Array | None) -> None:
        self._codes, self._scales = codes, scales

    @property
    def shape(self) -> Shape:
        return self._codes.shape

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in stored_arrays(self).values())

    def numpy(self) -> HostArray:
        values = np.empty(prod(self.shape), np.float32)
        for start, part in state_parts(self):
            values[start : start + len(part)] = part
        return values.reshape(self.shape)

    def write(self, values: ArrayLike) -> None:
        """Replace the contents with the nearest that can be stored."""
        array = values_to_write(values, self.shape)
        flat, size = np.broadcast_to(array, self.shape).flat, prod(self.shape)
        write_state_parts(
            self, (flat[i : i + PART_ELEMENTS] for i in range(0, size, PART_ELEMENTS))
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return self.numpy().astype(dtype or np.float32, copy=False)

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


def state_parts(state: StateArray) -> Iterator[tuple[int, HostArray]]:
    """Its values in flat pieces of bounded size, each with its position."""
    if not isinstance(state, Packed):
        return read_parts(state)
    scales = None if state._scales is None else state._scales.numpy()
    return ((start, unpacked(codes, scales, start)) for start, codes in read_parts(state._codes))


def write_state_parts(state: StateArray, parts: Iterable[HostArray]) -> None:
    """Replaces its values, in order, with those of pieces of any size."""
    if not isinstance(state, Packed):
        return write_parts(state, parts)
    scales = None if state._scales is None else np.zeros(state._scales.shape, np.int32)

    def packed() -> Iterator[HostArray]:
        for start, values in in_whole_blocks(parts, FLOAT32.dtype):
            codes = np.empty(len(values), state._codes.dtype)
            pack(values, codes, scales, start, HALFWAY)
            yield codes

    write_parts(state._codes, packed())
    if state._scales is not None and scales is not None:
        state._scales.write(scales)


def zeroed_states(backend: Backend, forms: Sequence[Form]) -> list[StateArray]:
    """Allocated together, so that they share blocks and one dispatch reaches them all."""
    scaled = [shape for shape, dtype in forms if dtype.kind in "iu" and dtype.itemsize == 1]
    wanted = [(shape, element_type(dtype)) for shape, dtype in forms]
    tensors = backend.allocate([*wanted, *((scales_shape(shape), INT32) for shape in scaled)])
    backend.fill(tensors)
    arrays = [*map(wrap, tensors)]
    scales = iter(arrays[len(forms) :])
    return [
        Packed(array, next(scales) if dtype.itemsize == 1 else None)
        if dtype.kind in "iu"
        else array
        for array, (_, dtype) in zip(arrays, forms, strict=False)
    ]


def form_of(state: StateArray) -> Form:
    return state.shape, codes_and_scales(state)[0].dtype


class Progress(NamedTuple):
    """The part of a parameter's state that stays on the host."""

    step: int = 0
    untouched: frozenset[str] = frozenset()  # arrays that no step has written yet
    numbers: tuple[tuple[str, float], ...] = ()  # by name, for the rules that keep any


def checked_number(name: str, value: Any) -> float:
    return {"mu_product": up_to_one, "prev_loss": finite}.get(name, non_negative)(name, value)


class Clock:
    """Shared by the parameters that move in step, so that one assignment advances them all."""

    __slots__ = ("members", "progress")

    def __init__(self, progress: Progress, members: int = 1) -> None:
        self.members = members  # 0 once any of them has left it
        self.progress = progress


class Entry:
    """One parameter of an optimizer, with its state."""

    __slots__ = ("arrays", "clock", "group", "is_array", "label", "mask", "name", "parameter")

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter
        self.is_array = isinstance(parameter, np.ndarray | Array)
        self.name: str | None = None
        self.label = ""
        self.group = 0
        self.mask: Array | None = None
        self.reset()

    def reset(self) -> None:
        self.arrays: dict[str, StateArray] = {}
        self.clock = Clock(Progress())

    @property
    def data(self) -> Any:
        return self.parameter if self.is_array else self.parameter.data

    def visible_state(self) -> dict[str, Any]:
        progress = self.clock.progress
        arrays = {name: a for name, a in self.arrays.items() if name not in progress.untouched}
        numbers = {"step": progress.step, **dict(progress.numbers)}
        return numbers | arrays if progress.step or arrays else {}
