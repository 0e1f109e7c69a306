// The codes of element types, from the table in _base/dtypes.py.

const uint FLOAT32 = 0, FLOAT16 = 1, BFLOAT16 = 2, INT32 = 3, INT64 = 4, UINT8 = 5, BOOL = 6,
    INT8 = 7, INT16 = 8, NF4 = 9, PACKED_NF4 = 10, NUMBER = 13, IOTA = 14;

// Of a specialization constant that has four bits for each operand.
uint nibble(uint nibbles, uint operand) {
    return nibbles >> 4 * operand & 15u;
}
