#version 450
#extension GL_GOOGLE_include_directive : require

// Softmax and the negative log-likelihood in one: a row's loss, log Σ exp(x) − x[label], or its
// gradient, softmax(x) − onehot(label). The probabilities are never stored.
//
// In general the target is a distribution, times each class's weight. With T as its sum, the loss
// is Σ target · (log Σ exp(x) − x), and the gradient T · softmax(x) − target.

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const bool GRADIENT = true;
layout(constant_id = 2) const bool WORKGROUP_PER_ROW = true;  // or else one invocation
layout(constant_id = 3) const uint LOGITS_TYPE = 0;
layout(constant_id = 4) const bool HAS_WEIGHTS = false;
layout(constant_id = 5) const bool SMOOTHS = false;

#include "include/formats.glsl"
#include "include/floats.glsl"

layout(binding = 0, std430) writeonly buffer Target { float target[]; };
layout(binding = 1, std430) readonly buffer Logits { uint logit_words[]; };
layout(binding = 2, std430) readonly buffer Labels { uint labels[]; };
layout(binding = 3, std430) readonly buffer Factors { float factors[]; };
layout(binding = 4, std430) readonly buffer ClassWeights { float class_weights[]; };

layout(push_constant) uniform Constants {
    uint first_group;
    uint rows, classes;
    uint target_offset, logits_offset, labels_offset, factors_offset, weights_offset;
    float smoothing;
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

float logit(uint at) {
    if (LOGITS_TYPE == FLOAT32) return uintBitsToFloat(logit_words[at]);
    return widen_one(logit_words[at / 2], at, LOGITS_TYPE);
}

float weight(float x, float largest) {
    return exponential(difference(vec4(x), vec4(largest))).x;
}

float class_weight(uint i) {
    return HAS_WEIGHTS ? class_weights[weights_offset + i] : 1.0;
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
    uint start = logits_offset + row * classes, label = labels[labels_offset + row];
    bool counts = label < classes;

    float largest = logit(start), total = 0.0;
    for (uint i = first; i < classes; i += stride) largest = max(largest, logit(start + i));
    largest = over_row(largest, false);
    // Smoothing spreads a share of the target over all the classes.
    float share = smoothing / float(classes), spread = 0.0, spread_margins = 0.0;
    for (uint i = first; i < classes; i += stride) {
        float x = logit(start + i);
        total += weight(x, largest);
        if (SMOOTHS) spread += class_weight(i);
        if (SMOOTHS && !GRADIENT) spread_margins += class_weight(i) * (largest - x);
    }
    total = over_row(total, true);
    float own = (1.0 - smoothing) * class_weight(counts ? label : 0), mass = own;
    if (SMOOTHS) mass += share * over_row(spread, true);
    if (SMOOTHS && !GRADIENT) spread_margins = share * over_row(spread_margins, true);

    if (GRADIENT) {
        float factor = factors[factors_offset + row];
        for (uint i = first; i < classes; i += stride) {
            float wanted = (i == label ? own : 0.0) + (SMOOTHS ? share * class_weight(i) : 0.0);
            float slope = mass * (weight(logit(start + i), largest) / total) - wanted;
            target[target_offset + row * classes + i] = counts ? factor * slope : 0.0;
        }
    } else if (first == 0) {
        vec4 margin = difference(vec4(largest), vec4(logit(start + (counts ? label : 0))));
        float loss = mass * logarithm(vec4(total)).x + own * margin.x + spread_margins;
        target[target_offset + row] = counts ? loss : 0.0;
    }
}
