#version 450
#extension GL_GOOGLE_include_directive : require

// AffectAdam: Adam's rule on a gradient with L2 folded in, g + l2 * w.

#include "include/adam.glsl"
#include "include/update.glsl"
