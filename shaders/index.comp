#version 450
#extension GL_GOOGLE_include_directive : require

// Gathers from a table along one axis, or scatters to it. Vulkan has no atomic sum of floats, so
// before a scatter the equal indices are linked into chains. The first of a chain then adds them
// all, in order, or else the last one is stored.

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint MODE = 0;
layout(constant_id = 2) const bool INTEGERS = false;
// Four bits for each operand.
layout(constant_id = 3) const uint TYPES = 0;
layout(constant_id = 4) const uint ACCESSES = 0;

#include "include/operands.glsl"

const uint GATHER = 0, LINK = 1, SCATTER = 2, SCATTER_ADD = 3;
const uint TARGET = 0, SOURCE = 1, INDICES = 2, LINKS = 3;
const uint FOLLOWS = 0x80000000u;  // A link holds this flag, and the next position or else 0.

// A vector has one entry for each operand. Only the table has a stride along the rows.
layout(push_constant) uniform Constants {
    uint first_group;
    uint vec4s, length1, count, width;
    uint first_row, rows;  // the part of the table that is bound
    uint unused;
    uvec4 offsets, strides0, strides1, position_strides, column_strides, row_strides;
};

uint index_at(uvec4 line, uint position) {
    uint at = line[INDICES] + position * position_strides[INDICES];
    return load(INDICES, nibble(TYPES, INDICES), REPEATED, uvec4(at), true).x;
}

uint link(uvec4 line, uint position) {
    uint own = index_at(line, position), follows = 0, next = 0;
    for (uint other = count; other-- > 0;) {
        bool same = index_at(line, other) == own;
        if (same && other > position) next = other;
        if (same && other < position) follows = FOLLOWS;
    }
    return follows | next;
}

uvec4 load_columns(uint operand, uint start, uvec4 columns) {
    uvec4 at = start + columns * column_strides[operand];
    return load(operand, nibble(TYPES, operand), nibble(ACCESSES, operand), at, INTEGERS);
}

uvec4 sum_of(uvec4 a, uvec4 b) {
    return INTEGERS ? a + b : floatBitsToUint(uintBitsToFloat(a) + uintBitsToFloat(b));
}

void main() {
    uint index = (first_group + gl_WorkGroupID.x) * gl_WorkGroupSize.x + gl_LocalInvocationID.x;
    if (index >= vec4s) return;
    uint row_vec4s = (width + 3) / 4, column = index % row_vec4s * 4;
    uint position = index / row_vec4s % count, plane = index / row_vec4s / count;
    uvec4 line = offsets + plane / length1 * strides0 + plane % length1 * strides1;
    if (MODE == LINK) {
        target_words[line[LINKS] + position] = link(line, position);
        return;
    }
    uint row = index_at(line, position) - first_row;
    if (row >= rows) return;
    uvec4 starts = line + position * position_strides + row * row_strides;
    uvec4 columns = min(column + uvec4(0, 1, 2, 3), width - 1);

    uint own_link = MODE == GATHER ? 0 : word(LINKS, starts[LINKS]);
    if ((own_link & (MODE == SCATTER ? ~FOLLOWS : FOLLOWS)) != 0) return;
    uvec4 result = load_columns(SOURCE, starts[SOURCE], columns);
    if (MODE == SCATTER_ADD) {
        for (uint next = own_link; next != 0; next = word(LINKS, line[LINKS] + next) & ~FOLLOWS) {
            uint start = line[SOURCE] + next * position_strides[SOURCE];
            result = sum_of(result, load_columns(SOURCE, start, columns));
        }
        result = sum_of(load_columns(TARGET, starts[TARGET], columns), result);
    }
    uvec4 at = starts[TARGET] + columns * column_strides[TARGET];
    store(nibble(TYPES, TARGET), nibble(ACCESSES, TARGET), at, width - column, result);
}
