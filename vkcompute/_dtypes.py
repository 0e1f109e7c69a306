"""Facts about element types. bfloat16 is known by name, so ml_dtypes is never imported for it."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

HostArray = NDArray[Any]
DType = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT32: DType = np.dtype(np.int32)
BYTE: DType = np.dtype(np.uint8)

# In the order of the format constants in shaders/include/formats.glsl.
SHADER_FORMATS = ("float32", "float16", "bfloat16")


@cache
def shader_format(dtype: DType) -> int | None:
    """The constant by which shaders know this type, if they can load it."""
    if dtype.isnative and dtype.name in SHADER_FORMATS:
        return SHADER_FORMATS.index(dtype.name)
    return None


def shader_dtype(dtype: DType) -> DType:
    """The type in which a shader sees host values of this one."""
    if shader_format(dtype) is not None:
        return dtype
    native = dtype.newbyteorder("=")
    return FLOAT32 if shader_format(native) is None else native


@cache
def state_format(dtype: DType) -> int:
    """As in shaders/include/states.glsl."""
    return {"int16": 2, "int8": 3, "uint8": 4}.get(dtype.name, 0)


@cache
def is_real(dtype: DType) -> bool:
    return dtype.kind in "biuf" or dtype.name == "bfloat16"


@cache
def is_trainable(dtype: DType) -> bool:
    return dtype.name in (*SHADER_FORMATS, "float64")


def maths_dtype(weights: DType) -> DType:
    """The type in which weights of this type are updated and their state is kept."""
    return FLOAT64 if weights.itemsize == 8 else FLOAT32


def operand_values(values: Any) -> HostArray:
    """Host values in the type in which operations take them: float32 or int32."""
    array = np.asarray(values)
    if not is_real(array.dtype):
        raise TypeError(
            f"an operand must hold real numbers, not {type(values).__name__} of {array.dtype}"
        )
    if array.dtype.kind not in "biu":
        with np.errstate(over="ignore"):
            return array.astype(FLOAT32, copy=False)
    narrow = array.astype(INT32, copy=False)
    if not np.can_cast(array.dtype, INT32) and (narrow != array).any():
        raise ValueError(f"the integer {array[narrow != array][0]} is beyond the range of int32")
    return narrow
