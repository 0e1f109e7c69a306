#version 450
#extension GL_GOOGLE_include_directive : require

// Adamax: Adam under the infinity norm (Kingma and Ba, 2015).

#include "include/variant.glsl"

#define STATES 2

struct Scalars {
    float beta1, one_minus_beta1;
    float beta2;
    float step_size;
    float epsilon;
};

void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 m, inout vec4 u) {
    m = s.beta1 * m + s.one_minus_beta1 * g;
    u = max(s.beta2 * u, abs(g) + s.epsilon);
    w -= s.step_size * (m / u);
}

#include "include/update.glsl"
