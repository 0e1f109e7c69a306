#version 450
#extension GL_GOOGLE_include_directive : require

// NAdam: Adam with Nesterov momentum (Dozat, 2016).

#include "include/variant.glsl"

#define STATES 2

struct Scalars {
    float beta1, one_minus_beta1;
    float beta2, one_minus_beta2;
    float gradient_step, momentum_step;
    float epsilon;
};

void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 m, inout vec4 v) {
    m = s.beta1 * m + s.one_minus_beta1 * g;
    v = s.beta2 * v + s.one_minus_beta2 * g * g;
    w -= (s.gradient_step * g + s.momentum_step * m) / (sqrt(v) + s.epsilon);
}

#include "include/update.glsl"
