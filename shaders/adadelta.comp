#version 450
#extension GL_GOOGLE_include_directive : require

// Adadelta (Zeiler, 2012).

#include "include/variant.glsl"

#define STATES 2

struct Scalars {
    float lr;
    float rho, one_minus_rho;
    float epsilon;
};

void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 v, inout vec4 u) {
    v = s.rho * v + s.one_minus_rho * g * g;
    vec4 delta = sqrt(u + s.epsilon) / sqrt(v + s.epsilon) * g;
    u = s.rho * u + s.one_minus_rho * delta * delta;
    w -= s.lr * delta;
}

#include "include/update.glsl"
