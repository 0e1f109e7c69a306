#version 450
#extension GL_GOOGLE_include_directive : require

// Adafactor (Shazeer and Stern, 2018). For a matrix, adafactor-factors.comp has run before it.

#include "include/variant.glsl"
#include "include/adafactor.glsl"

#define STATES 3
#define WHOLE_TENSOR

void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 row, inout vec4 column, inout vec4 variance) {
    if (HAS_STATE2) variance += s.rate * (g * g - variance);
    else variance = HAS_STATE1 ? row * column : row;
    w = g / sqrt(max(variance, s.epsilon1 * s.epsilon1));
}

float step_size(Scalars s, float w_size, float u_size) {
    return s.lr * max(w_size, s.epsilon2) / max(u_size / s.d, 1.0);
}

#include "include/update.glsl"
