#version 450
#extension GL_GOOGLE_include_directive : require

// The matrix that Muon (Jordan et al., 2024) orthogonalizes. It takes the place of the weights.

#include "include/variant.glsl"

#define STATES 1

struct Scalars {
    float momentum, one_minus_momentum;
    float nesterov;
};

void rule(Scalars s, inout vec4 result, vec4 g, inout vec4 m) {
    m = s.momentum * m + s.one_minus_momentum * g;
    result = s.nesterov != 0.0 ? s.momentum * m + s.one_minus_momentum * g : m;
}

#include "include/update.glsl"
