"""Raw memory for the compiled loops."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from .update.rule import SCALED_BLOCK

SCRATCH_FLOATS = SCALED_BLOCK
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
def at_address(context: Any, number: Any, dtype: Any) -> Any:
    pointer = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64, dtype), generate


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


def _place(context: Any, builder: Any, counts: Any, arguments: Any) -> Any:
    first = context.make_array(counts)(context, builder, arguments[0]).data
    return builder.gep(first, [arguments[1]])


@intrinsic
def add_atomically(context: Any, counts: Any, index: Any, amount: Any) -> Any:
    """To one of an array of int64. Returns its value before."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _place(context, builder, counts, arguments)
        return builder.atomic_rmw("add", place, arguments[2], "seq_cst")

    return types.int64(counts, types.int64, types.int64), generate


@intrinsic
def read_atomically(context: Any, counts: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_place(context, builder, counts, arguments), "seq_cst", 8)

    return types.int64(counts, types.int64), generate


@intrinsic
def write_atomically(context: Any, counts: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store_atomic(
            arguments[2], _place(context, builder, counts, arguments), "seq_cst", 8
        )

    return types.void(counts, types.int64, types.int64), generate


@intrinsic
def fetch_ahead(context: Any, pointer: Any) -> Any:
    """Asks for a later block of elements, so that memory is busy while this one is worked on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, word = cgutils.voidptr_t, cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [address, word, word, word])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [address], kind)
        first = builder.bitcast(arguments[0], address)
        size = SCALED_BLOCK * pointer.dtype.bitwidth // 8
        reading, to_level_2, as_data = word(0), word(2), word(1)
        for offset in range(2 * size, 3 * size, CACHE_LINE):
            builder.call(
                prefetch, [builder.gep(first, [word(offset)]), reading, to_level_2, as_data]
            )

    return types.void(pointer), generate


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
