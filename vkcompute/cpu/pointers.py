"""Raw memory for the compiled loops, and the loading and storing of each format through it."""

from types import FunctionType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable

from .._backend import SCALED_BLOCK
from . import formats, random

# In NumPy's ABI, an array's data pointer is the first field after the object's header.
_DATA_POINTER = object.__basicsize__
CACHE_LINE = 64
_U: Any = np.uint32

inlined = register_jitable(error_model="numpy", forceinline=True)

for _module in (formats, random):
    for _function in vars(_module).values():
        if isinstance(_function, FunctionType) and _function is not formats.select:
            inlined(_function)


@overload(formats.select, jit_options={"forceinline": True})
def _select(condition: Any, a: Any, b: Any) -> Any:
    def choose(condition: Any, a: Any, b: Any) -> Any:
        return a if condition else b

    return choose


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
def _moved(context: Any, pointer: Any, count: Any) -> Any:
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
    """Room on the stack for one block of float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        room = cgutils.alloca_once(builder, context.get_value_type(types.float32), SCALED_BLOCK)
        room.align = 64
        return room

    return types.CPointer(types.float32)(), generate


# A loader gives a pointer to `count` elements as float32, from element `start` of the array with
# this id. It unpacks them into `room` if they are stored otherwise; its storer then packs them.


@inlined
def _noise(first: Any, i: int) -> Any:
    return _U(first + _U(_U(i) * _U(random.NOISE_STEP)))


@inlined
def _load_nothing(array: Any, scales: Any, start: int, count: int, room: Any) -> Any:
    return room


@inlined
def _load_float32(array: Any, scales: Any, start: int, count: int, room: Any) -> Any:
    return _moved(data(array, np.float32), start)


@inlined
def _store_nothing(
    array: Any, scales: Any, start: int, count: int, values: Any, stochastic: bool, noise: Any
) -> None:
    pass


@inlined
def _load_float16(array: Any, scales: Any, start: int, count: int, room: Any) -> Any:
    halves = _moved(data(array, np.uint16), start)
    for i in range(count):
        room[i] = formats.from_float16(halves[i])
    return room


@inlined
def _store_float16(
    array: Any, scales: Any, start: int, count: int, values: Any, stochastic: bool, noise: Any
) -> None:
    halves = _moved(data(array, np.uint16), start)
    for i in range(count):
        halves[i] = formats.to_float16(values[i], stochastic, _noise(noise, i))


@inlined
def _load_bfloat16(array: Any, scales: Any, start: int, count: int, room: Any) -> Any:
    halves = _moved(data(array, np.uint16), start)
    for i in range(count):
        room[i] = formats.from_bfloat16(halves[i])
    return room


@inlined
def _store_bfloat16(
    array: Any, scales: Any, start: int, count: int, values: Any, stochastic: bool, noise: Any
) -> None:
    halves = _moved(data(array, np.uint16), start)
    for i in range(count):
        halves[i] = formats.to_bfloat16(values[i], stochastic, _noise(noise, i))


@inlined
def _unpack(codes: Any, scales: Any, start: int, count: int, room: Any, signed: bool) -> Any:
    codes, scale = _moved(codes, start), data(scales, np.int32)[start // SCALED_BLOCK]
    for i in range(count):
        room[i] = formats.from_codes(codes[i], scale, signed)
    return room


@inlined
def _pack(
    codes: Any, scales: Any, start: int, count: int, values: Any, signed: bool, noise: Any
) -> None:
    codes, levels, top = _moved(codes, start), _as_integers(values), np.int32(0)
    for i in range(count):
        level = formats.to_levels(values[i], signed, _noise(noise, i))
        levels[i], top = level, max(top, formats.finite_size(level, signed))
    scale = formats.scale_for(top, signed)
    data(scales, np.int32)[start // SCALED_BLOCK] = scale
    for i in range(count):
        codes[i] = formats.to_codes(levels[i], scale, signed)


@intrinsic
def _as_integers(context: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.int32)(pointer), generate


@inlined
def _load_int8(array: Any, scales: Any, start: int, count: int, room: Any) -> Any:
    return _unpack(data(array, np.int8), scales, start, count, room, True)


@inlined
def _store_int8(
    array: Any, scales: Any, start: int, count: int, values: Any, stochastic: bool, noise: Any
) -> None:
    _pack(data(array, np.int8), scales, start, count, values, True, noise)


@inlined
def _load_uint8(array: Any, scales: Any, start: int, count: int, room: Any) -> Any:
    return _unpack(data(array, np.uint8), scales, start, count, room, False)


@inlined
def _store_uint8(
    array: Any, scales: Any, start: int, count: int, values: Any, stochastic: bool, noise: Any
) -> None:
    _pack(data(array, np.uint8), scales, start, count, values, False, noise)


# By the name of the array's type.
ACCESS: dict[str | None, tuple[Any, Any]] = {
    None: (_load_nothing, _store_nothing),
    "float32": (_load_float32, _store_nothing),
    "float16": (_load_float16, _store_float16),
    "bfloat16": (_load_bfloat16, _store_bfloat16),
    "int16": (_load_bfloat16, _store_bfloat16),
    "int8": (_load_int8, _store_int8),
    "uint8": (_load_uint8, _store_uint8),
}
