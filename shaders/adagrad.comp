#version 450
#extension GL_GOOGLE_include_directive : require

// Adagrad (Duchi et al., 2011).

#include "include/variant.glsl"

#define STATES 1

struct Scalars {
    float step_size;
    float epsilon;
};

void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 total) {
    total += g * g;
    w -= s.step_size * (g / (sqrt(total) + s.epsilon));
}

#include "include/update.glsl"
