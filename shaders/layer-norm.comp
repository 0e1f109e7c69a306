#version 450
#extension GL_GOOGLE_include_directive : require

// LayerNorm, or RMSNorm if it does not centre, and their gradients.

#include "include/rows.glsl"

layout(constant_id = 4) const uint MODE = 0;
layout(constant_id = 5) const bool CENTRES = true;
layout(constant_id = 6) const uint PARTS = 1;  // of the rows, for the parameters' gradients
layout(constant_id = 7) const bool ADDS = false;
layout(constant_id = 8) const bool ADDS_ONE = false;  // to the weight

const uint FORWARD = 0, INPUT_GRADIENT = 1, PARAMETER_GRADIENTS = 2;
const uint X = 1, WEIGHT = 2, BIAS = 3, G = 3;

#define statistics_offset extra0
#define total_offset extra1

// For each row, the mean and one over the deviation.
layout(binding = 4, std430) buffer Statistics { vec2 statistics[]; };
// What x has got of its gradient so far, such as through a residual connection. It is row-major.
layout(binding = 5, std430) readonly buffer Total { float total[]; };

vec4 standardized(Row row, uint column, vec2 own) {
    return difference(four(row, X, column), own.xxxx) * own.y;
}

vec4 weighted(Row row, uint column, vec4 values) {
    if (!is_given(WEIGHT)) return values;
    vec4 weight = four(row, WEIGHT, column);
    return values * (ADDS_ONE ? 1.0 + weight : weight);
}

void forward(Row row) {
    vec4 own = vec4(0);
    float mean = 0.0;
    if (CENTRES) {  // Differences from the first element, so that the error follows their spread.
        vec4 first = four(row, X, 0).xxxx;
        FOR_COLUMNS(width) own += before(width, column, difference(four(row, X, column), first), vec4(0));
        mean = first.x + row_sum(own) / float(width);
    }
    own = vec4(0);
    FOR_COLUMNS(width) {
        vec4 distance = before(width, column, difference(four(row, X, column), vec4(mean)), vec4(0));
        own += distance * distance;
    }
    vec2 found = vec2(mean, inversesqrt(row_sum(own) / float(width) + epsilon));
    if (row.exists && gl_LocalInvocationID.x % TEAM == 0) statistics[statistics_offset + row.index] = found;
    FOR_COLUMNS(width) {
        vec4 y = weighted(row, column, standardized(row, column, found));
        store_four(row, column, is_given(BIAS) ? y + four(row, BIAS, column) : y);
    }
}

void input_gradient(Row row) {
    vec2 own = statistics[statistics_offset + row.index];
    vec4 plain = vec4(0), along = vec4(0);
    FOR_COLUMNS(width) {
        vec4 g = weighted(row, column, four(row, G, column));
        plain += before(width, column, g, vec4(0));
        along += before(width, column, g * standardized(row, column, own), vec4(0));
    }
    vec4 means = over_team(vec4(total_of(plain), total_of(along), 0, 0), true, 1) / float(width);
    FOR_COLUMNS(width) {
        vec4 g = weighted(row, column, four(row, G, column));
        vec4 across = g - standardized(row, column, own) * means.y;
        vec4 result = (CENTRES ? difference(across, means.xxxx) : across) * own.y;
        uvec4 at = total_offset + row.index * width + min(column + uvec4(0, 1, 2, 3), width - 1);
        if (ADDS) result += vec4(total[at.x], total[at.y], total[at.z], total[at.w]);
        store_four(row, column, result);
    }
}

// Here a team takes four columns of one part of the rows, and neighbours take neighbouring columns.
// The target has the shape (PARTS, 2, width), for the weight and the bias.
void parameter_gradients() {
    uint teams = gl_WorkGroupSize.x / TEAM, group = first_group + gl_WorkGroupID.x;
    uint part = group % PARTS, member = gl_LocalInvocationID.x / teams;
    uint wanted = 4 * (group / PARTS * teams + gl_LocalInvocationID.x % teams);
    uint column = min(wanted, (width - 1) & ~3u);
    vec4 of_weight = vec4(0), of_bias = vec4(0);
    for (uint index = part * TEAM + member; index < rows; index += PARTS * TEAM) {
        Row row = row_at(index);
        vec4 g = four(row, G, column);
        of_weight += g * standardized(row, column, statistics[statistics_offset + index]);
        of_bias += g;
    }
    mat2x4 sums = mat2x4(over_team(of_weight, true, teams), over_team(of_bias, true, teams));
    if (member > 0 || wanted >= width) return;
    for (uint i = 0; i < 2; i++) {
        uvec4 at = (2 * part + i) * width + min(column + uvec4(0, 1, 2, 3), width - 1);
        vec4 sum = i == 0 ? sums[0] : sums[1];
        if (resumes != 0) sum += uintBitsToFloat(load(0, FLOAT32, SCATTERED, at, false));
        store(FLOAT32, SCATTERED, at, width - column, floatBitsToUint(sum));
    }
}

void main() {
    if (MODE == FORWARD) forward(own_row());
    else if (MODE == INPUT_GRADIENT) input_gradient(own_row());
    else parameter_gradients();
}
