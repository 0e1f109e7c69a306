#version 450
#extension GL_GOOGLE_include_directive : require

// Gradient descent, with heavy-ball or Nesterov momentum (Sutskever et al., 2013).

#include "include/variant.glsl"

#define STATES 1
const bool MOMENTUM = HAS_STATE0;

struct Scalars {
    float lr;
    float momentum, one_minus_dampening;
    float nesterov;
};

void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 velocity) {
    if (MOMENTUM) {
        velocity = s.momentum * velocity + s.one_minus_dampening * g;
        g = s.nesterov != 0.0 ? g + s.momentum * velocity : velocity;
    }
    w -= s.lr * g;
}

#include "include/update.glsl"
