#version 450
#extension GL_GOOGLE_include_directive : require

// Schedule-free AdamW (Defazio et al., 2024). The weights are the point y of the paper.

#include "include/variant.glsl"

#define STATES 2

struct Scalars {
    float lr, y_step, toward_z;
    float beta2, one_minus_beta2;
    float root_correction, epsilon;
    float weight_decay;
    float first_step;
};

void rule(Scalars s, inout vec4 y, vec4 g, inout vec4 z, inout vec4 v) {
    z = s.first_step != 0.0 ? y : z;
    v = s.beta2 * v + s.one_minus_beta2 * g * g;
    vec4 direction = s.root_correction * (g / (sqrt(v) + s.epsilon)) + s.weight_decay * y;
    y += s.toward_z * (z - y) - s.y_step * direction;
    z -= s.lr * direction;
}

#include "include/update.glsl"
