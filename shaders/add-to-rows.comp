#version 450
#extension GL_GOOGLE_include_directive : require

// Adds rows of values to the rows of a table that indices name, as in an embedding's gradient.
// Vulkan has no atomic sum of floats, and the order must be fixed anyway. So the positions are cut
// into windows, in which equal indices are chained, and the chains of one row are then put in order.
//
// LINK    finds each position's next equal in its window, and lists the heads of chains by row.
// CHAINS  sums each chain, and finds which head comes next in its row's list.
// ROWS    adds a row's sums, in the order of their positions.

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint STAGE = 0;
// Four bits for each operand.
layout(constant_id = 2) const uint TYPES = 0;
layout(constant_id = 3) const uint ACCESSES = 0;

#include "include/operands.glsl"

const uint LINK = 0, CHAINS = 1, ROWS = 2;
const uint TABLE = 0, VALUES = 1, INDICES = 2;
const uint WINDOW = 256;
const uint FOLLOWS = 0x80000000u;  // marks a link that is not the first of its chain

// In `latest` and `listed_before` a position counts from 1, so that 0 ends the list.
struct Links {
    uint in_window, listed_before, in_row;
};

layout(binding = 4, std430) buffer Latest { uint latest[]; };  // for each row; it starts as zeros
layout(binding = 5, std430) buffer AllLinks { Links links[]; };
layout(binding = 6, std430) buffer Partials { float partials[]; };

// A vector has one entry for each operand.
layout(push_constant) uniform Constants {
    uint first_group;
    uint count, width;
    uint first_row, rows;  // the part of the table that is bound
    uint unused0, unused1, unused2;
    uvec4 offsets, position_strides, column_strides, row_strides;
};

uint row_at(uint position) {
    uint at = offsets[INDICES] + position * position_strides[INDICES];
    return load(INDICES, nibble(TYPES, INDICES), REPEATED, uvec4(at), true).x - first_row;
}

void link(uint position, uint row) {
    uint first = position / WINDOW * WINDOW, follows = 0, next = 0;
    for (uint other = min(first + WINDOW, count); other-- > first;) {
        bool same = row_at(other) == row;
        if (same && other > position) next = other;
        if (same && other < position) follows = FOLLOWS;
    }
    links[position].in_window = follows | next;
    if (follows == 0) links[position].listed_before = atomicExchange(latest[row], position + 1);
}

uint link_in_row(uint position, uint row) {
    uint follows = 0, next = 0;
    for (uint listed = latest[row]; listed != 0; listed = links[listed - 1].listed_before) {
        uint other = listed - 1;
        if (other > position && (next == 0 || other < next)) next = other;
        if (other < position) follows = FOLLOWS;
    }
    return follows | next;
}

vec4 four(uint operand, uint start, uvec4 columns) {
    uvec4 at = offsets[operand] + start + columns * column_strides[operand];
    return uintBitsToFloat(load(operand, nibble(TYPES, operand), nibble(ACCESSES, operand), at, false));
}

void main() {
    uint index = (first_group + gl_WorkGroupID.x) * gl_WorkGroupSize.x + gl_LocalInvocationID.x;
    uint row_vec4s = STAGE == LINK ? 1 : (width + 3) / 4;
    uint position = index / row_vec4s, column = index % row_vec4s * 4;
    if (position >= count) return;
    uint row = row_at(position);
    if (row >= rows) return;
    if (STAGE == LINK) {
        link(position, row);
        return;
    }
    if ((links[position].in_window & FOLLOWS) != 0) return;
    uvec4 columns = min(column + uvec4(0, 1, 2, 3), width - 1), at = position * width + columns;
    vec4 sum = vec4(0);
    if (STAGE == CHAINS) {
        if (column == 0) links[position].in_row = link_in_row(position, row);
        do {
            sum += four(VALUES, position * position_strides[VALUES], columns);
            position = links[position].in_window & ~FOLLOWS;
        } while (position != 0);
        // Lanes past the row's end share its last place, but a vec4 load has filled them otherwise.
        for (uint i = 0; i < 4; i++) if (column + i < width) partials[at[i]] = sum[i];
    } else if ((links[position].in_row & FOLLOWS) == 0) {
        do {
            at = position * width + columns;
            sum += vec4(partials[at.x], partials[at.y], partials[at.z], partials[at.w]);
            position = links[position].in_row & ~FOLLOWS;
        } while (position != 0);
        uint start = row * row_strides[TABLE];
        uvec4 result = floatBitsToUint(four(TABLE, start, columns) + sum);
        at = offsets[TABLE] + start + columns * column_strides[TABLE];
        store(nibble(TYPES, TABLE), nibble(ACCESSES, TABLE), at, width - column, result);
    }
}
