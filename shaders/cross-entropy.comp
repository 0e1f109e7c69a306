#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require

// Softmax and the negative log-likelihood in one: a row's loss, log Σ exp(x) − x[label], its
// gradient, softmax(x) − onehot(label), or both. The probabilities are never stored.
//
// In general the target is a distribution, times each class's weight. With T as its sum, the loss
// is Σ target · (log Σ exp(x) − x), and the gradient T · softmax(x) − target.

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint TYPES = 0;  // four bits for each operand, NUMBER if it is absent
layout(constant_id = 2) const uint GRADIENT_ACCESS = 0;
layout(constant_id = 3) const bool WORKGROUP_PER_ROW = true;  // or else one invocation
layout(constant_id = 4) const bool SMOOTHS = false;
layout(constant_id = 5) const bool CAPS = false;  // A logit x becomes softcap · tanh(x / softcap).

#include "include/target.glsl"
#include "include/floats.glsl"

const uint GRADIENT = 0, LOSSES = 1, LOGITS = 2, LABELS = 3, FACTORS = 4, WEIGHTS = 5;

layout(binding = 1, std430) writeonly buffer Losses { float losses[]; };
layout(binding = 2, std430) readonly buffer Logits { uint logit_words[]; };
layout(binding = 3, std430) readonly buffer Labels { uint labels[]; };
layout(binding = 4, std430) readonly buffer Factors { float factors[]; };
layout(binding = 5, std430) readonly buffer ClassWeights { float class_weights[]; };

layout(push_constant) uniform Constants {
    uint first_group;
    uint rows, classes;
    uint gradient_stride, logits_stride;  // from row to row
    uint offsets[6];
    float smoothing, scale, softcap;
};

const uint LARGEST_WORKGROUP = 256;
shared float of_invocation[LARGEST_WORKGROUP];

// The workgroup's size is a power of two.
float over_row(float own, bool sum) {
    if (!WORKGROUP_PER_ROW) return own;
    uint id = gl_LocalInvocationID.x;
    for (uint distance = gl_WorkGroupSize.x / 2; distance > 0; distance /= 2) {
        of_invocation[id] = own;
        barrier();
        own = sum ? own + of_invocation[id ^ distance] : max(own, of_invocation[id ^ distance]);
        barrier();
    }
    return own;
}

bool is_given(uint operand) {
    return nibble(TYPES, operand) != NUMBER;
}

float logit(uint at) {
    uint type = nibble(TYPES, LOGITS);
    float x = type == FLOAT32 ? uintBitsToFloat(logit_words[at]) : widen_one(logit_words[at / 2], at, type);
    return CAPS ? softcap * hyperbolic_tangent(vec4(x / softcap)).x : x;
}

float weight(float x, float largest) {
    return exponential(difference(vec4(x), vec4(largest))).x;
}

float class_weight(uint i) {
    return is_given(WEIGHTS) ? class_weights[offsets[WEIGHTS] + i] : 1.0;
}

void main() {
    uint row = first_group + gl_WorkGroupID.x, first = gl_LocalInvocationID.x;
    uint stride = gl_WorkGroupSize.x;
    if (!WORKGROUP_PER_ROW) {
        row = row * stride + first;
        first = 0;
        stride = 1;
        if (row >= rows) return;
    }
    uint start = offsets[LOGITS] + row * logits_stride, label = labels[offsets[LABELS] + row];
    bool counts = label < classes;
    uint end = counts ? classes : 0;  // The logits of an ignored row may be anything.

    float largest = logit(start), total = 0.0;
    for (uint i = first; i < end; i += stride) largest = max(largest, logit(start + i));
    largest = over_row(largest, false);
    // Smoothing spreads a share of the target over all the classes.
    float share = smoothing / float(classes), spread = 0.0, spread_margins = 0.0;
    for (uint i = first; i < end; i += stride) {
        float x = logit(start + i);
        total += weight(x, largest);
        if (SMOOTHS) spread += class_weight(i);
        if (SMOOTHS && is_given(LOSSES)) spread_margins += class_weight(i) * (largest - x);
    }
    total = over_row(total, true);
    float own = (1.0 - smoothing) * class_weight(counts ? label : 0), mass = own;
    if (SMOOTHS) mass += share * over_row(spread, true);
    if (SMOOTHS && is_given(LOSSES)) spread_margins = share * over_row(spread_margins, true);

    if (is_given(LOSSES) && first == 0) {
        vec4 margin = difference(vec4(largest), vec4(logit(start + (counts ? label : 0))));
        float loss = mass * logarithm(vec4(total)).x + own * margin.x + spread_margins;
        losses[offsets[LOSSES] + row] = counts ? loss : 0.0;
    }
    if (!is_given(GRADIENT)) return;
    float factor = is_given(FACTORS) ? factors[offsets[FACTORS] + row] : scale;
    for (uint column = 4 * first; column < classes; column += 4 * stride) {
        vec4 slopes = vec4(0);
        [[unroll]] for (uint j = 0; j < 4; j++) {
            uint i = min(column + j, classes - 1);
            float wanted = (i == label ? own : 0.0) + (SMOOTHS ? share * class_weight(i) : 0.0);
            if (counts) {
                float x = logit(start + i);
                slopes[j] = factor * (mass * (weight(x, largest) / total) - wanted);
                if (CAPS) slopes[j] *= 1.0 - (x / softcap) * (x / softcap);
            }
        }
        uvec4 at = offsets[GRADIENT] + row * gradient_stride + column + uvec4(0, 1, 2, 3);
        store(nibble(TYPES, GRADIENT), GRADIENT_ACCESS, at, classes - column, floatBitsToUint(slopes));
    }
}
