"""The table of element types. Its codes are those of shaders/include/types.glsl."""

import sys
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

HostArray = NDArray[Any]
DType = np.dtype[Any]

# By NumPy's name. bfloat16 is known only by that, so ml_dtypes is imported only to make one.
_CODES = dict(float32=0, float16=1, bfloat16=2, int32=3, int64=4, uint8=5, bool=6, int8=7, int16=8)
_LAST_FLOAT, _LAST_READABLE = _CODES["bfloat16"], _CODES["bool"]
NO_CODE = 15


class ElementType:
    """A NumPy type and what shaders can do with it. There is one object for each."""

    def __init__(self, dtype: DType, code: int, block: tuple[int, int] | None = None) -> None:
        """A quantized type lies in blocks, each of so many elements and bytes."""
        self.dtype, self.code, self.itemsize = dtype, code, dtype.itemsize
        self.block_elements, self.block_bytes = block or (1, self.itemsize)
        self.is_integer = dtype.kind in "biu"
        self.is_shader_float = code <= _LAST_FLOAT
        self.is_readable = code <= _LAST_READABLE  # by arithmetic; any type can be copied

    def bytes_for(self, elements: int) -> int:
        return -(-elements // self.block_elements) * self.block_bytes

    def elements_in(self, size: int) -> int:
        return size // self.block_bytes * self.block_elements

    def __deepcopy__(self, memo: object) -> "ElementType":
        return self

    def __repr__(self) -> str:
        return str(self.dtype)


@cache
def element_type(dtype: DType) -> ElementType:
    return ElementType(dtype, _CODES.get(dtype.name, NO_CODE) if dtype.isnative else NO_CODE)


FLOAT16, FLOAT32, FLOAT64, INT16, INT32, INT64, UINT8, BOOL = (
    element_type(np.dtype(name)) for name in ("f2", "f4", "f8", "i2", "i4", "i8", "u1", "?")
)
# The result of a comparison. Users see int32, but `~` negates it and it cannot be an index.
MASK = ElementType(INT32.dtype, INT32.code)
# Only the right operand of a product has these types. It is a view of an array of int32 words.
NF4 = ElementType(FLOAT32.dtype, 9, block=(64, 36))
PACKED_NF4 = ElementType(FLOAT32.dtype, 10, block=(256, 132))
# Operands with no memory: a Python number, and integers that equal their own positions.
NUMBER, IOTA = ElementType(INT32.dtype, 13), ElementType(INT32.dtype, 14)


def named_type(dtype: DTypeLike) -> ElementType:
    """From anything that NumPy takes as a type, or "bfloat16"."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        import ml_dtypes

        dtype = ml_dtypes.bfloat16
    resolved: DType = np.dtype(dtype)
    if not is_real(resolved):
        raise TypeError(f"a device array holds real numbers, not {resolved}")
    return element_type(resolved if resolved.isnative else resolved.newbyteorder("="))


def shader_type(dtype: DType) -> ElementType:
    """The float type in which a shader gets host values of this one."""
    native = named_type(dtype)
    return native if native.is_shader_float else FLOAT32


@cache
def is_real(dtype: DType) -> bool:
    return dtype.kind in "biuf" or dtype.name == "bfloat16"


@cache
def is_trainable(dtype: DType) -> bool:
    return dtype.name in ("float32", "float16", "bfloat16", "float64")


def maths_dtype(weights: DType) -> DType:
    """The type in which weights of this type are updated and their state is kept."""
    return (FLOAT64 if weights.itemsize == 8 else FLOAT32).dtype


def widened(values: HostArray) -> HostArray:
    """As float32. For bfloat16, a shift of the bits is three times as fast as the cast."""
    if element_type(values.dtype).code != _CODES["bfloat16"]:
        return values.astype(np.float32, copy=False)
    bits = values.view(np.uint16).astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def rounded(values: HostArray, type_: ElementType | None) -> HostArray:
    """As float32, after rounding to the type, if there is one."""
    with np.errstate(over="ignore"):
        return widened(values if type_ is None else values.astype(type_.dtype, copy=False))


def in_float32(array: HostArray) -> HostArray:
    """float64's lowest number becomes float32's. As -inf, it would turn a masked row to NaN."""
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32)
    if array.dtype == np.float64:
        narrow[array == -sys.float_info.max] = np.finfo(np.float32).min
    return narrow


def operand_values(values: Any) -> tuple[HostArray, ElementType]:
    """Host values in the type in which operations take them: float32, int32 or a mask."""
    array = np.asarray(values)
    if array.dtype == FLOAT32.dtype:
        return array, FLOAT32
    if not is_real(array.dtype):
        raise TypeError(
            f"an operand must hold real numbers, not {type(values).__name__} of {array.dtype}"
        )
    if array.dtype.kind not in "biu":
        return in_float32(array), FLOAT32
    narrow = array.astype(np.int32, copy=False)
    if narrow is not array and array.itemsize >= 4 and (narrow != array).any():
        raise ValueError(f"the integer {array[narrow != array][0]} is beyond the range of int32")
    return narrow, MASK if array.dtype.kind == "b" else INT32


def refuse_rounding(values: HostArray) -> None:
    """Of a model's input. Beyond 2²⁴ float32 skips whole numbers, which would lose Unix times."""
    if values.dtype == np.float64:
        large = values[(abs(values) > 2**24) & (abs(values) < np.finfo(np.float32).max)]
        for x in large[large != large.astype(np.float32)][:1]:
            raise ValueError(
                f"the float64 input {x} would be rounded to {np.float32(x):.1f}, since the device "
                "works in float32. Subtract an offset first, or pass it as float32"
            )
