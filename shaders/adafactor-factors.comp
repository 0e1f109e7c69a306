#version 450
#extension GL_GOOGLE_include_directive : require

// Moves Adafactor's factors toward the mean squares of a gradient's rows and columns, for any
// number of stacks of matrices. _kernels/update/factors.py plans it.
//
// PARTS   An invocation sums a part of one row, or of four columns, as far as its stretch has it.
// BLEND   An invocation adds the parts of one row or column, and moves its factor.
// SHARES  A workgroup divides one matrix's row factors by their mean.

#define GRADIENT_ACCESS readonly
#include "include/variant.glsl"
#include "include/adafactor.glsl"
#include "include/clipping.glsl"
#include "include/squares.glsl"

const uint PARTS = 0, BLEND = 1, SHARES = 2;

// Each is a sum of squares, and the number of its terms that are not frozen.
layout(binding = 5, std430) restrict buffer Parts { vec2 parts[]; };
layout(binding = 6, std430) restrict buffer Shares { float shares[]; };
layout(binding = 7, std430) restrict buffer RowFactors { float row_factors[]; };
layout(binding = 8, std430) restrict buffer ColumnFactors { float column_factors[]; };

uint row_count, quads;  // of all the matrices, and the vec4s of one row
uint row_parts, column_parts;  // of one row, and of one column
uint first_of_columns, parts_of_a_stretch;

// The squares of four neighbours in a row. Those that are frozen or elsewhere are not counted.
mat2x4 squares_at(uint row, uint quad) {
    uint first = row * chunk.width + 4 * quad - chunk.start;
    uvec4 lanes = uvec4(0, 1, 2, 3);
    vec4 g = vec4(0), counts = vec4(0);
    if ((chunk.width | chunk.start) % 4 == 0) {
        if (first < chunk.elements) {
            g = load_gradient(chunk.gradient + first / 4);
            counts = vec4(load_trained(chunk.mask + first / 4));
        }
    } else {
        for (uint lane = 0; lane < 4; lane++) {
            uint at = first + lane;
            if (at >= chunk.elements || 4 * quad + lane >= chunk.width) continue;
            vec4 picked = vec4(equal(lanes, uvec4(at % 4))), own = vec4(equal(lanes, uvec4(lane)));
            vec4 four = mix(vec4(0), load_gradient(chunk.gradient + at / 4), bvec4(picked));
            g = mix(g, vec4(four.x + four.y + four.z + four.w), bvec4(own));
            counts += own * dot(picked, vec4(load_trained(chunk.mask + at / 4)));
        }
    }
    return mat2x4(mix(vec4(0), g * g, bvec4(counts)), counts);
}

// Here `chunk.partial` is the stretch's number in its tensor.
void sum_part(uint item) {
    uint first = 2 * chunk.weights + chunk.partial * parts_of_a_stretch;
    mat2x4 sums = mat2x4(0);
    if (item < first_of_columns) {
        uint row = item / row_parts;
        for (uint quad = item % row_parts; quad < quads; quad += row_parts) sums += squares_at(row, quad);
        parts[first + item] = vec4(1) * sums;
        return;
    }
    uint quad = (item - first_of_columns) % quads, part = (item - first_of_columns) / quads;
    uint matrix = part / column_parts, count = (chunk.height + column_parts - 1) / column_parts;
    if (matrix >= chunk.matrices) return;
    uint top = part % column_parts * count;
    for (uint row = top; row < min(top + count, chunk.height); row++) {
        sums += squares_at(matrix * chunk.height + row, quad);
    }
    uint at = first + first_of_columns + part * chunk.width + 4 * quad;
    parts[at] = vec2(sums[0].x, sums[1].x);
    if (4 * quad + 1 < chunk.width) parts[at + 1] = vec2(sums[0].y, sums[1].y);
    if (4 * quad + 2 < chunk.width) parts[at + 2] = vec2(sums[0].z, sums[1].z);
    if (4 * quad + 3 < chunk.width) parts[at + 3] = vec2(sums[0].w, sums[1].w);
}

// Here `chunk.partial` is the number of stretches.
vec2 sum_of_parts(uint first, uint stride, uint count) {
    vec2 total = vec2(0);
    for (uint i = 0; i < chunk.partial * count; i++) {
        total += parts[2 * chunk.weights + i / count * parts_of_a_stretch + first + i % count * stride];
    }
    return total;
}

float blended(float factor, vec2 total) {
    return factor + scalars.rate * (total.x / max(total.y, 1.0) - factor);
}

void blend(uint item) {
    if (item < row_count) {
        vec2 total = sum_of_parts(item * row_parts, 1, row_parts);
        uint at = 4 * chunk.states[0] + item;
        row_factors[at] = blended(row_factors[at], total);
        shares[4 * chunk.average + item] = min(total.y, 1.0);  // for now, whether the row counts
    } else if (item - row_count < chunk.matrices * chunk.width) {
        uint matrix = (item - row_count) / chunk.width, column = (item - row_count) % chunk.width;
        uint first = first_of_columns + matrix * column_parts * chunk.width + column;
        uint at = 4 * chunk.states[1] + item - row_count;
        column_factors[at] = blended(column_factors[at], sum_of_parts(first, chunk.width, column_parts));
    }
}

shared float mean_factor;

void share_out(uint matrix) {
    uint id = gl_LocalInvocationID.x;
    uint factors = 4 * chunk.states[0] + matrix * chunk.height, own = 4 * chunk.average + matrix * chunk.height;
    vec3 sums = vec3(0), error = vec3(0);
    for (uint row = id; row < chunk.height; row += gl_WorkGroupSize.x) {
        accumulate(sums, error, vec3(row_factors[factors + row], shares[own + row], 0));
    }
    sums = sum_over_workgroup(Squares(sums, 0)).sums;
    if (id == 0) mean_factor = max(sums.x / max(sums.y, 1.0), scalars.epsilon1);
    barrier();
    for (uint row = id; row < chunk.height; row += gl_WorkGroupSize.x) {
        shares[own + row] = row_factors[factors + row] / mean_factor;
    }
}

void main() {
    chunk = own_stretch();
    if (is_skipped()) return;
    load_hyperparameters();
    row_count = chunk.matrices * chunk.height;
    quads = (chunk.width + 3) / 4;
    row_parts = min((quads + 31) / 32, 1024);
    column_parts = min((chunk.height + 63) / 64, 1024);
    first_of_columns = row_count * row_parts;
    parts_of_a_stretch = first_of_columns + chunk.matrices * column_parts * chunk.width;

    uint item = chunk.position * gl_WorkGroupSize.x + gl_LocalInvocationID.x;
    if (STAGE == PARTS) sum_part(item);
    if (STAGE == BLEND) blend(item);
    if (STAGE == SHARES) share_out(chunk.position);
}
