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

void main() {
    Chunk chunk = own_chunk();
    float factor = abs(scalars[chunk.row * ROW_FLOATS]);
    vec3 sums = vec3(0), error = vec3(0);
    uvec4 largest = uvec4(0);

    for (uint i = gl_LocalInvocationID.x; i < vec4s_in(chunk); i += gl_WorkGroupSize.x) {
        uvec4 bits = load_gradient_bits(chunk.gradient + i) & MAGNITUDE;
        bits = mix(uvec4(0), bits, lessThan(4 * i + uvec4(0, 1, 2, 3), uvec4(chunk.elements)));
        bits = mix(uvec4(0), bits, load_trained(chunk.mask + i));
        vec4 g = uintBitsToFloat(bits) * factor;
        // Unscaling can overflow too.
        largest = max(largest, max(bits, floatBitsToUint(g) & MAGNITUDE));

        bvec4 small = lessThan(g, vec4(SMALL_BELOW)), big = greaterThan(g, vec4(BIG_ABOVE));
        accumulate(sums, error, vec3(
            sum_of_squares(g, small, SCALE_UP),
            sum_of_squares(g, equal(small, big), 1.0),
            sum_of_squares(g, big, SCALE_DOWN)));
    }

    uvec2 pair = max(largest.xy, largest.zw);
    Squares total = sum_over_workgroup(Squares(sums, max(pair.x, pair.y)));
    if (gl_LocalInvocationID.x == 0) partials[chunk.slot + chunk.position] = total;
}
