#version 450
#extension GL_GOOGLE_include_directive : require

// Turns runs of partial sums into norms: one run over everything, and perhaps one for each tensor.
// Here a stretch is a run: `elements` partial sums, starting at `row`.
// The sums with which a whole-tensor rule measures its tensors are only added up.

#include "include/variant.glsl"
#include "include/table.glsl"
#include "include/formats.glsl"
#include "include/norm.glsl"
#include "include/squares.glsl"

layout(binding = 1, std430) restrict readonly buffer Partials { Squares partials[]; };
layout(binding = 2, std430) restrict writeonly buffer Norms { Norm norms[]; };
layout(binding = 2, std430) restrict writeonly buffer Totals { Squares totals[]; };

const float TORCH_EPSILON = 1e-6;
const float BEYOND_ANY_ROOT = 1e37;

// The root of the larger scale's sum, with the next smaller one converted and added.
float root_of_sum(float larger, float smaller) {
    precise float converted = smaller * SCALE_DOWN * SCALE_DOWN;
    return sqrt(larger + converted);
}

Norm finish(Squares total) {
    if (total.largest >= INFINITE) return Norm(0.0, 0.0, total.largest, BEYOND_ANY_ROOT);
    float small = total.sums.x, middling = total.sums.y, big = total.sums.z;
    if (big > 0.0) {
        float value = root_of_sum(big, middling);
        precise float root = sqrt(value) * sqrt(SCALE_UP);
        return Norm(value, SCALE_UP, total.largest, root);
    }
    float value = middling > 0.0 ? root_of_sum(middling, small) : sqrt(small);
    float unit = middling > 0.0 ? 1.0 : SCALE_DOWN;
    float epsilon = BARE_NORMS ? 0.0 : TORCH_EPSILON;
    return Norm(value, unit, total.largest, sqrt(value * unit + epsilon));
}

void main() {
    Chunk run = own_stretch();
    vec3 sums = vec3(0), error = vec3(0);
    uint largest = 0;
    for (uint i = gl_LocalInvocationID.x; i < run.elements; i += gl_WorkGroupSize.x) {
        Squares partial = partials[run.row + i];
        accumulate(sums, error, partial.sums);
        largest = max(largest, partial.largest);
    }
    Squares total = sum_over_workgroup(Squares(sums, largest));
    if (gl_LocalInvocationID.x != 0) return;
    if (STAGE == MEASURING) totals[run.slot] = total;
    else norms[run.slot] = finish(total);
}
