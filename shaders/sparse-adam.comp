#version 450
#extension GL_GOOGLE_include_directive : require

// Adam for the rows that a sparse gradient has touched. Usually it is given only those. Where it
// has to go through the whole table, the last operand says which they are.

#include "include/variant.glsl"

#define STATES 3

struct Scalars {
    float one_minus_beta1, one_minus_beta2;
    float step_size;
    float epsilon;
};

void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 m, inout vec4 v, inout vec4 touched) {
    bvec4 moves = HAS_STATE2 ? bvec4(touched) : bvec4(true);
    m = mix(m, m + s.one_minus_beta1 * (g - m), moves);
    v = mix(v, v + s.one_minus_beta2 * (g * g - v), moves);
    w = mix(w, w - s.step_size * (m / (sqrt(v) + s.epsilon)), moves);
}

#include "include/update.glsl"
