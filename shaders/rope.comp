#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require

// Rotary positions: element i of a row's first half turns with element i of its second half.

#include "include/rows.glsl"

layout(constant_id = 4) const bool GRADIENT = false;
layout(constant_id = 5) const bool HALF_TABLES = false;  // Both halves have the same angles.

const uint X = 1, COS = 2, SIN = 3;

void main() {
    Row first = own_row(), second = first;
    uint half_width = width / 2;
    second.starts += half_width * column_strides * uvec4(1, 1, !HALF_TABLES, !HALF_TABLES);
    FOR_COLUMNS(half_width) {
        uvec4 own = min(column + uvec4(0, 1, 2, 3), half_width - 1);
        vec4 values[2][4];
        [[unroll]] for (uint i = 0; i < 6; i++) {
            uint operand = 1 + i / 2;
            uvec4 at = (i % 2 == 0 ? first : second).starts[operand] + own * column_strides[operand];
            uvec4 bits = load(operand, nibble(TYPES, operand), nibble(ACCESSES, operand), at, false);
            values[i % 2][operand] = uintBitsToFloat(bits);
        }
        [[unroll]] for (uint i = 0; i < 2; i++) {
            vec4 turned = values[1 - i][X] * values[GRADIENT ? 1 - i : i][SIN];
            vec4 result = values[i][X] * values[i][COS] + ((i == 0) == GRADIENT ? turned : -turned);
            uvec4 at = (i == 0 ? first : second).starts[0] + own * column_strides[0];
            uvec4 bits = floatBitsToUint(result);
            if (first.exists) store(nibble(TYPES, 0), nibble(ACCESSES, 0), at, half_width - column, bits);
        }
    }
}
