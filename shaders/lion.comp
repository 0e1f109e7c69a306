#version 450
#extension GL_GOOGLE_include_directive : require

// Lion (Chen et al., 2023).

#include "include/variant.glsl"

#define STATES 1

struct Scalars {
    float lr;
    float beta1, one_minus_beta1;
    float beta2, one_minus_beta2;
};

void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 m) {
    w -= s.lr * sign(s.beta1 * m + s.one_minus_beta1 * g);
    m = s.beta2 * m + s.one_minus_beta2 * g;
}

#include "include/update.glsl"
