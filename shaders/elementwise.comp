#version 450
#extension GL_GOOGLE_include_directive : require

// A function of up to three strided inputs, reduced over a short loop. The host builds long
// reductions from several passes, so they need no atomics and always add in the same order.

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint FUNCTION = 0;
layout(constant_id = 2) const bool INTEGERS = false;
layout(constant_id = 3) const uint REDUCTION = 0;
layout(constant_id = 4) const bool LOOPS = true;
layout(constant_id = 5) const uint RANK = 4;
// Four bits for each operand.
layout(constant_id = 6) const uint TYPES = 0;
layout(constant_id = 7) const uint ACCESSES = 0;

#include "include/operands.glsl"
#include "include/functions.glsl"

const uint SUM = 0, MAX = 1, MIN = 2;

// A vector has one entry for each operand.
layout(push_constant) uniform Constants {
    uint first_group;
    uint vec4s, vec4s_per_invocation;
    uint length1, length2, length3;  // of the axes after the first
    uint loop_length;
    float scale;
    uvec4 offsets, strides0, strides1, strides2, strides3;
    uint resumes;  // from the target, where an earlier part of the loop left its result
    uint a_loop_stride, b_loop_stride, c_loop_stride;
};

uvec4 load_operand(uint operand, uvec4 starts, uvec4 columns) {
    uint type = nibble(TYPES, operand);
    if (type == NUMBER) return uvec4(offsets[operand]);  // Its bits travel as its offset.
    uvec4 at = starts[operand] + columns * strides3[operand];
    return load(operand, type, nibble(ACCESSES, operand), at, INTEGERS);
}

uvec4 evaluate(uvec4 starts, uvec4 columns) {
    uvec4 a = load_operand(1, starts, columns);
    uvec4 b = load_operand(2, starts, columns);
    uvec4 c = load_operand(3, starts, columns);
    if (INTEGERS) return uvec4(integer_function(ivec4(a), ivec4(b), ivec4(c)));
    return floatBitsToUint(
        float_function(uintBitsToFloat(a), uintBitsToFloat(b), uintBitsToFloat(c)));
}

uvec4 combine(uvec4 total, uvec4 term) {
    if (INTEGERS) {
        ivec4 a = ivec4(total), b = ivec4(term);
        return uvec4(REDUCTION == SUM ? a + b : REDUCTION == MAX ? max(a, b) : min(a, b));
    }
    vec4 a = uintBitsToFloat(total), b = uintBitsToFloat(term);
    if (REDUCTION == SUM) return floatBitsToUint(a + b);
    return floatBitsToUint(keeping_nans(REDUCTION == MAX ? max(a, b) : min(a, b), a, b));
}

uvec4 converted(uvec4 bits) {
    if (nibble(TYPES, 0) >= INT32) return INTEGERS ? bits : uvec4(ivec4(uintBitsToFloat(bits)));
    return floatBitsToUint(scale * (INTEGERS ? vec4(ivec4(bits)) : uintBitsToFloat(bits)));
}

// `inverse` is (2³² − 1) / divisor. A processor has no instruction that divides a vector of integers.
uint divide(uint n, uint divisor, uint inverse) {
    uint quotient, low;
    umulExtended(n, inverse, quotient, low);
    return quotient + uint(n - quotient * divisor >= divisor);
}

void work_on(uint index, uvec3 lengths, uvec3 inverses) {
    uvec4 starts = offsets;
    uint column = 4 * index;
    if (RANK > 1) {
        uint row = divide(index, lengths.z, inverses.z);
        column = 4 * (index - row * lengths.z);
        if (RANK > 2) {
            uint plane = divide(row, length2, inverses.y), volume = divide(plane, length1, inverses.x);
            starts += volume * strides0 + (plane - volume * length1) * strides1;
            row -= plane * length2;
        }
        starts += row * strides2;
    }
    uvec4 columns = min(column + uvec4(0, 1, 2, 3), length3 - 1);

    // Drivers inline every call before they specialize, so one call compiles twice as fast as two.
    uvec4 result = uvec4(0);
    for (uint i = 0; i < (LOOPS ? loop_length : 1); i++) {
        uvec4 term = evaluate(starts, columns);
        result = i == 0 ? term : combine(result, term);
        starts.yzw += uvec3(a_loop_stride, b_loop_stride, c_loop_stride);
    }
    result = converted(result);
    if (LOOPS) {
        if (resumes != 0) result = combine(load_operand(0, starts, columns), result);
    }
    uvec4 at = starts.x + columns * strides3.x;
    store(nibble(TYPES, 0), nibble(ACCESSES, 0), at, length3 - column, result);
}

void main() {
    uint size = gl_WorkGroupSize.x, share = size * vec4s_per_invocation;
    uint first = (first_group + gl_WorkGroupID.x) * share, end = min(first + share, vec4s);
    uvec3 lengths = uvec3(length1, length2, (length3 + 3) / 4), inverses = 0xffffffffu / lengths;
    for (uint index = first + gl_LocalInvocationID.x; index < end; index += size) {
        work_on(index, lengths, inverses);
    }
}
