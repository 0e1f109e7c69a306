"""The numbers from the SPIR-V specification that reflection needs."""

MAGIC = 0x07230203
NEWEST_VERSION = 0x00010300  # what Vulkan 1.1 accepts


class Op:
    NAME = 5
    MEMBER_NAME = 6
    EXTENSION = 10
    ENTRY_POINT = 15
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_MATRIX = 24
    TYPE_ARRAY = 28
    TYPE_RUNTIME_ARRAY = 29
    TYPE_STRUCT = 30
    TYPE_POINTER = 32
    CONSTANT = 43
    CONSTANT_COMPOSITE = 44
    SPEC_CONSTANT = 50
    SPEC_CONSTANT_COMPOSITE = 51
    SPEC_CONSTANT_OP = 52
    FUNCTION = 54
    FUNCTION_END = 56
    FUNCTION_CALL = 57
    VARIABLE = 59
    DECORATE = 71
    MEMBER_DECORATE = 72
    I_ADD = 128
    I_SUB = 130
    I_MUL = 132


class Decoration:
    BUFFER_BLOCK = 3
    ROW_MAJOR = 4
    ARRAY_STRIDE = 6
    MATRIX_STRIDE = 7
    BUILT_IN = 11
    NON_WRITABLE = 24
    BINDING = 33
    DESCRIPTOR_SET = 34
    OFFSET = 35


class StorageClass:
    UNIFORM_CONSTANT = 0
    UNIFORM = 2
    WORKGROUP = 4
    PUSH_CONSTANT = 9
    STORAGE_BUFFER = 12


class Capability:
    MATRIX = 0
    SHADER = 1
    FLOAT16 = 9
    FLOAT64 = 10
    INT64 = 11
    INT16 = 22
    INT8 = 39
    GROUP_NON_UNIFORM = 61  # the seven other subgroup capabilities follow it
    STORAGE_BUFFER_16_BIT_ACCESS = 4433
    STORAGE_BUFFER_8_BIT_ACCESS = 4448
