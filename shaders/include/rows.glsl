// What the kernels that reduce along rows share. A team of invocations takes one row, and a
// workgroup has as many teams as fit.

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint TEAM = 1;  // a power of two
// Four bits for each operand. One that is absent has the type NUMBER.
layout(constant_id = 2) const uint TYPES = 0;
layout(constant_id = 3) const uint ACCESSES = 0;

#include "operands.glsl"
#include "floats.glsl"

// A vector has one entry for each operand.
layout(push_constant) uniform Constants {
    uint first_group;
    uint rows, length1, length2, width;  // The rows are on three axes.
    float epsilon;
    uint extra0;  // Each shader has its own names for the two extra words.
    uint resumes;  // from the target, where earlier rows have left their sums
    uvec4 offsets, strides0, strides1, strides2, column_strides;
    uint extra1;
};

const uint LARGEST_WORKGROUP = 256;
shared vec4 of_invocation[LARGEST_WORKGROUP];

// Over the invocations of a team, which lie `spacing` apart.
vec4 over_team(vec4 own, bool sum, uint spacing) {
    uint id = gl_LocalInvocationID.x;
    for (uint distance = TEAM / 2; distance > 0; distance /= 2) {
        of_invocation[id] = own;
        barrier();
        vec4 other = of_invocation[id ^ distance * spacing];
        own = sum ? own + other : max(own, other);
        barrier();
    }
    return own;
}

float total_of(vec4 x) {
    return (x.x + x.y) + (x.z + x.w);
}

float row_sum(vec4 own) {
    return over_team(vec4(total_of(own)), true, 1).x;
}

struct Row {
    uint index;
    uvec4 starts;
    bool exists;  // A team past the end repeats the last row, so as to reach the same barriers.
};

Row row_at(uint index) {
    uint own = min(index, rows - 1), plane = own / length2;
    uvec4 start = plane / length1 * strides0 + plane % length1 * strides1 + own % length2 * strides2;
    return Row(own, offsets + start, index < rows);
}

Row own_row() {
    uint invocation = (first_group + gl_WorkGroupID.x) * (gl_WorkGroupSize.x / TEAM);
    return row_at(invocation + gl_LocalInvocationID.x / TEAM);
}

#define FOR_COLUMNS(end) \
    for (uint column = gl_LocalInvocationID.x % TEAM * 4; column < (end); column += 4 * TEAM)

bool is_given(uint operand) {
    return nibble(TYPES, operand) != NUMBER;
}

uvec4 places(Row row, uint operand, uint column) {
    return row.starts[operand] + min(column + uvec4(0, 1, 2, 3), width - 1) * column_strides[operand];
}

vec4 four(Row row, uint operand, uint column) {
    uvec4 at = places(row, operand, column);
    return uintBitsToFloat(load(operand, nibble(TYPES, operand), nibble(ACCESSES, operand), at, false));
}

// The values of the four columns that are before `end`, and `otherwise` for the rest.
vec4 before(uint end, uint column, vec4 values, vec4 otherwise) {
    return mix(otherwise, values, lessThan(column + uvec4(0, 1, 2, 3), uvec4(end)));
}

void store_four(Row row, uint column, vec4 values) {
    if (!row.exists) return;
    uvec4 at = places(row, 0, column);
    store(nibble(TYPES, 0), nibble(ACCESSES, 0), at, width - column, floatBitsToUint(values));
}
