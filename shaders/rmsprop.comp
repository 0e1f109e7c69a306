#version 450
#extension GL_GOOGLE_include_directive : require

// RMSprop (Tieleman and Hinton, 2012), and its centered form (Graves, 2013).

#include "include/variant.glsl"

#define STATES 3
const bool MOMENTUM = HAS_STATE1;
const bool CENTERED = HAS_STATE2;

struct Scalars {
    float lr;
    float alpha, one_minus_alpha;
    float epsilon;
    float momentum;
    float least_variance;
};

void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 v, inout vec4 velocity, inout vec4 mean) {
    v = s.alpha * v + s.one_minus_alpha * g * g;
    vec4 variance = v;
    if (CENTERED) {
        mean = s.alpha * mean + s.one_minus_alpha * g;
        // Under a steady gradient the difference cancels, and only rounding error is left.
        variance = max(v - mean * mean, v * s.least_variance);
    }
    vec4 direction = g / (sqrt(variance) + s.epsilon);
    if (MOMENTUM) {
        velocity = s.momentum * velocity + direction;
        direction = velocity;
    }
    w -= s.lr * direction;
}

#include "include/update.glsl"
