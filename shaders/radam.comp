#version 450
#extension GL_GOOGLE_include_directive : require

// RAdam: Adam with a rectified rate (Liu et al., 2020).

#include "include/variant.glsl"

#define STATES 2

struct Scalars {
    float beta1, one_minus_beta1;
    float beta2, one_minus_beta2;
    float step_size;
    float epsilon;
    float adaptive;
};

void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 m, inout vec4 v) {
    m = s.beta1 * m + s.one_minus_beta1 * g;
    v = s.beta2 * v + s.one_minus_beta2 * g * g;
    w -= s.step_size * (s.adaptive != 0.0 ? m / (sqrt(v) + s.epsilon) : m);
}

#include "include/update.glsl"
