#version 450
#extension GL_GOOGLE_include_directive : require

// Resilient backpropagation (Riedmiller and Braun, 1993).

#include "include/variant.glsl"

#define STATES 2

struct Scalars {
    float first_size;  // takes the place of a size of 0
    float eta_minus, eta_plus;
    float smallest, largest;
};

void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 previous, inout vec4 size) {
    vec4 agreement = g * previous, zero = vec4(0);
    bvec4 turned = lessThan(agreement, zero);
    size = mix(size, vec4(s.first_size), equal(size, zero));
    size *= mix(mix(vec4(1), vec4(s.eta_plus), greaterThan(agreement, zero)), vec4(s.eta_minus), turned);
    size = min(max(size, s.smallest), s.largest);
    previous = mix(g, zero, turned);
    w -= mix(mix(zero, size, greaterThan(previous, zero)), -size, lessThan(previous, zero));
}

#include "include/update.glsl"
