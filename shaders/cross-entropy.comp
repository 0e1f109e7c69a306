#version 450
#extension GL_GOOGLE_include_directive : require

// Softmax and the negative log-likelihood in one: a row's loss, log Σ exp(x) − x[label], or its
// gradient, softmax(x) − onehot(label). The probabilities are never stored.

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const bool GRADIENT = true;
layout(constant_id = 2) const bool WORKGROUP_PER_ROW = true;  // or else one invocation
layout(constant_id = 3) const uint LOGITS_TYPE = 0;

#include "include/formats.glsl"
#include "include/floats.glsl"

layout(binding = 0, std430) writeonly buffer Target { float target[]; };
layout(binding = 1, std430) readonly buffer Logits { uint logit_words[]; };
layout(binding = 2, std430) readonly buffer Labels { uint labels[]; };
layout(binding = 3, std430) readonly buffer Factors { float factors[]; };

layout(push_constant) uniform Constants {
    uint first_group;
    uint rows, classes;
    uint target_offset, logits_offset, labels_offset, factors_offset;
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
    for (uint i = first; i < classes; i += stride) total += weight(logit(start + i), largest);
    total = over_row(total, true);

    if (GRADIENT) {
        float factor = factors[factors_offset + row];
        for (uint i = first; i < classes; i += stride) {
            float slope = weight(logit(start + i), largest) / total - float(i == label);
            target[target_offset + row * classes + i] = counts ? factor * slope : 0.0;
        }
    } else if (first == 0) {
        vec4 margin = difference(vec4(largest), vec4(logit(start + (counts ? label : 0))));
        target[target_offset + row] = counts ? (logarithm(vec4(total)) + margin).x : 0.0;
    }
}
