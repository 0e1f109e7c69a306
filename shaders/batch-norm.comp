#version 450
#extension GL_GOOGLE_include_directive : require

// BatchNorm and its gradient, each in two passes. A team takes one part of a channel. The first
// pass leaves each part's sums, and the second joins those of its channel and applies them.

#include "include/rows.glsl"

layout(constant_id = 4) const uint MODE = 0;
layout(constant_id = 5) const uint PARTS = 1;
layout(constant_id = 6) const bool TRAINING = true;
layout(constant_id = 7) const bool HAS_RUNNING = false;

const uint MOMENTS = 0, FORWARD = 1, GRADIENT_SUMS = 2, GRADIENT = 3;
const uint X = 1, WEIGHT = 2, BIAS = 3, G = 3;

// For each channel, the mean and one over the deviation.
layout(binding = 4, std430) buffer Statistics { vec2 statistics[]; };
// For each part, a count and then its mean and squared distances, or the sums of g and of g · x̂.
layout(binding = 5, std430) buffer Parts { vec4 parts[]; };
// The running mean and variance, or else the gradients of the bias and of the weight.
layout(binding = 6, std430) buffer First { float first[]; };
layout(binding = 7, std430) buffer Second { float second[]; };

// The rows' axes are channels and examples. `resumes` says that an earlier slice had these channels.
#define first_channel extra0
#define momentum uintBitsToFloat(extra1)

uint channel, part, member;
bool exists;

Row example(uint index) {
    return Row(index, offsets + (channel - first_channel) * strides1 + index * strides2, exists);
}

// Steps through the examples and their columns together. A division in the loop would be slow.
#define FOR_OWN_ELEMENTS \
    for (uvec2 at = place(part * TEAM + member), stride = place(PARTS * TEAM); at.x < length2; at = next(at, stride))

uvec2 place(uint fours) {
    uint in_a_row = (width + 3) / 4;
    return uvec2(fours / in_a_row, fours % in_a_row * 4);
}

uvec2 next(uvec2 at, uvec2 stride) {
    at += stride;
    return at.y < width ? at : uvec2(at.x + 1, at.y - (width + 3) / 4 * 4);
}

vec4 kept(uvec2 at, vec4 values) {
    return before(width, at.y, values, vec4(0));
}

vec4 distances(uvec2 at, float mean) {
    return difference(four(example(at.x), X, at.y), vec4(mean));
}

// As in Chan's formula for the variance.
vec4 joined(vec4 a, vec4 b) {
    if (MODE >= GRADIENT_SUMS) return a + b;
    float distance = difference(b, a).y, share = b.x / max(a.x + b.x, 1.0);
    vec4 both = vec4(a.x + b.x, a.y + distance * share, a.z + b.z + a.x * share * distance * distance, 0);
    return b.x == 0.0 ? a : a.x == 0.0 ? b : both;
}

void leave_sums() {
    // Distances from the first element, so that the error follows their spread.
    float centre = MODE == MOMENTS ? four(example(0), X, 0).x : statistics[channel].x;
    vec4 count = vec4(0), plain = vec4(0), along = vec4(0);
    FOR_OWN_ELEMENTS {
        vec4 term = MODE == MOMENTS ? distances(at, centre) : four(example(at.x), G, at.y);
        count += kept(at, vec4(1));
        plain += kept(at, term);
        if (MODE == GRADIENT_SUMS) along += kept(at, term * distances(at, centre));
    }
    vec4 own = over_team(vec4(total_of(count), total_of(plain), total_of(along), 0), true, 1);
    if (MODE == MOMENTS) {
        own.y = centre + own.y / max(own.x, 1.0);
        FOR_OWN_ELEMENTS {
            vec4 distance = kept(at, distances(at, own.y));
            along += distance * distance;
        }
        own.z = row_sum(along);
    }
    uint index = channel * PARTS + part;
    if (exists && member == 0) parts[index] = resumes != 0 ? joined(parts[index], own) : own;
}

void apply() {
    vec4 sums = vec4(0);
    for (uint i = 0; i < PARTS && (TRAINING || MODE == GRADIENT); i++) {
        sums = joined(sums, parts[channel * PARTS + i]);
    }
    bool reports = exists && part == 0 && member == 0 && resumes == 0;
    vec2 own;
    if (MODE == GRADIENT) {
        own = statistics[channel];
        sums.z *= own.y;
        if (reports) first[channel] = sums.y, second[channel] = sums.z;
    } else {
        own = TRAINING ? vec2(sums.y, sums.z / sums.x) : vec2(first[channel], second[channel]);
        own.y = inversesqrt(own.y + epsilon);
        if (reports) statistics[channel] = own;
        if (reports && TRAINING && HAS_RUNNING) {
            first[channel] += momentum * (sums.y - first[channel]);
            second[channel] += momentum * (sums.z / (sums.x - 1.0) - second[channel]);
        }
    }
    float scale = own.y * (is_given(WEIGHT) ? four(example(0), WEIGHT, 0).x : 1.0);
    float shift = MODE == FORWARD && is_given(BIAS) ? four(example(0), BIAS, 0).x : 0.0;
    vec2 means = vec2(sums.y, sums.z * own.y) / sums.x;
    FOR_OWN_ELEMENTS {
        vec4 y = MODE == FORWARD ? distances(at, own.x) : four(example(at.x), G, at.y);
        if (MODE == GRADIENT && TRAINING) y = difference(y, means.xxxx) - distances(at, own.x) * means.y;
        store_four(example(at.x), at.y, y * scale + shift);
    }
}

void main() {
    uint team = (first_group + gl_WorkGroupID.x) * (gl_WorkGroupSize.x / TEAM) + gl_LocalInvocationID.x / TEAM;
    exists = team / PARTS < length1;
    channel = first_channel + min(team / PARTS, length1 - 1);
    part = team % PARTS, member = gl_LocalInvocationID.x % TEAM;
    if (MODE == MOMENTS || MODE == GRADIENT_SUMS) leave_sums();
    else apply();
}
