"""Raw memory for the compiled loops."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from .rule import SCALED_BLOCK

# In NumPy's ABI, an array's data pointer is the first field after the object's header.
_DATA_POINTER = object.__basicsize__
CACHE_LINE = 64

inlined = register_jitable(error_model="numpy", forceinline=True)


@intrinsic
def data(context: Any, array_id: Any, dtype: Any) -> Any:
    """A pointer to the elements of the array with this id(). Python would take a microsecond."""
    pointer = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        field = builder.add(arguments[0], context.get_constant(types.uintp, _DATA_POINTER))
        return builder.load(builder.inttoptr(field, context.get_value_type(pointer).as_pointer()))

    return pointer(types.uintp, dtype), generate


@intrinsic
def address(context: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], context.get_value_type(types.int64))

    return types.int64(pointer), generate


@intrinsic
def moved(context: Any, pointer: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.int64), generate


@intrinsic
def _prefetch(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, word = cgutils.voidptr_t, cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        reading, every_cache, as_data = word(0), word(3), word(1)
        builder.call(
            function, [builder.inttoptr(arguments[0], pointer), reading, every_cache, as_data]
        )

    return types.void(types.int64), generate


@inlined
def fetch_block(array: Any, start: int, itemsize: int) -> None:
    """Asks for a block ahead of time, so that memory is busy while others are being packed."""
    first = address(data(array, np.uint8)) + start * itemsize
    for offset in range(0, SCALED_BLOCK * itemsize, CACHE_LINE):
        _prefetch(first + offset)


@intrinsic
def scratch(context: Any) -> Any:
    """Memory on the stack for one block of float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        buffer = cgutils.alloca_once(builder, context.get_value_type(types.float32), SCALED_BLOCK)
        buffer.align = 64
        return buffer

    return types.CPointer(types.float32)(), generate


@intrinsic
def as_integers(context: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.int32)(pointer), generate
