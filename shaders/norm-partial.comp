#version 450
#extension GL_GOOGLE_include_directive : require

// The one read of the gradients that norms need: a sum of squares for each chunk.

#define GRADIENT_ACCESS readonly
#include "include/variant.glsl"
#include "include/table.glsl"
#include "include/gradients.glsl"
#include "include/squares.glsl"

// Each row starts with the gradient's factor, whatever the rule.
layout(binding = 1, std430) restrict readonly buffer Rows { float scalars[]; };
layout(binding = 2, std430) restrict writeonly buffer Partials { Squares partials[]; };

float sum_of_squares(vec4 values, bvec4 counted, float scale) {
    precise vec4 scaled = mix(vec4(0), values, counted) * scale;
    return dot(scaled, scaled);
}

Chunk chunk;

// The bits of the magnitudes in vec4 i, and 0 for what does not count.
uvec4 magnitudes(uint i) {
    uvec4 bits = load_gradient_bits(chunk.gradient + i) & MAGNITUDE;
    bits = mix(uvec4(0), bits, lessThan(4 * i + uvec4(0, 1, 2, 3), uvec4(chunk.elements)));
    return mix(uvec4(0), bits, load_trained(chunk.mask + i));
}

void main() {
    chunk = own_chunk();
    uint id = gl_LocalInvocationID.x, end = vec4s_in(chunk), size = gl_WorkGroupSize.x;
    float factor = abs(scalars[chunk.row * ROW_FLOATS]);
    vec3 sums = vec3(0), error = vec3(0);
    uvec4 tops = uvec4(0);
    for (uint i = id; i < end; i += size) {
        uvec4 bits = magnitudes(i);
        precise vec4 g = uintBitsToFloat(bits) * factor;
        tops = max(tops, bits);
        accumulate(sums, error, vec3(0, dot(g, g), 0));
    }
    uint top = max(max(tops.x, tops.y), max(tops.z, tops.w));
    uint scaled_top = floatBitsToUint(uintBitsToFloat(top) * factor) & MAGNITUDE;  // It can overflow.
    sums = vec3(0, sums.y, 0);

    // Beside a largest value of middling size, no square overflows, and none that underflows matters.
    if (top != 0 && (scaled_top < floatBitsToUint(1048576.0 * SMALL_BELOW) || scaled_top > floatBitsToUint(BIG_ABOVE))) {
        sums = error = vec3(0);
        for (uint i = id; i < end; i += size) {
            vec4 g = uintBitsToFloat(magnitudes(i)) * factor;
            bvec4 small = lessThan(g, vec4(SMALL_BELOW)), big = greaterThan(g, vec4(BIG_ABOVE));
            accumulate(sums, error, vec3(
                sum_of_squares(g, small, SCALE_UP),
                sum_of_squares(g, equal(small, big), 1.0),
                sum_of_squares(g, big, SCALE_DOWN)));
        }
    }

    Squares total = sum_over_workgroup(Squares(sums, max(top, scaled_top)));
    if (id == 0) partials[chunk.slot + chunk.position] = total;
}
