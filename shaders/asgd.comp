#version 450
#extension GL_GOOGLE_include_directive : require

// Averaged gradient descent (Polyak and Juditsky, 1992).

#include "include/variant.glsl"

#define STATES 1

struct Scalars {
    float eta;
    float decay;  // 1 - lambda * eta
    float mu;
};

void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 mean) {
    w = s.decay * w - s.eta * g;
    mean = s.mu == 1.0 ? w : mean + s.mu * (w - mean);
}

#include "include/update.glsl"
