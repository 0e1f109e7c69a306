#version 450
#extension GL_GOOGLE_include_directive : require

// LAMB (You et al., 2020): Adam's direction, and a step in proportion to the tensor's norm.

#include "include/variant.glsl"

#define STATES 2
#define WHOLE_TENSOR

struct Scalars {
    float lr, weight_decay;
    float beta1, one_minus_beta1;
    float beta2, one_minus_beta2;
    float correction, epsilon;
};

void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 m, inout vec4 v) {
    m = s.beta1 * m + s.one_minus_beta1 * g;
    v = s.beta2 * v + s.one_minus_beta2 * g * g;
    w = s.correction * (m / (sqrt(v) + s.epsilon)) + s.weight_decay * w;
}

float step_size(Scalars s, float w_size, float u_size) {
    return w_size == 0.0 || u_size == 0.0 ? s.lr : s.lr * (w_size / u_size);
}

#include "include/update.glsl"
