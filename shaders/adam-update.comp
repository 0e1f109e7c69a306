#version 450
#extension GL_GOOGLE_include_directive : require

// Adam and AdamW. They differ only in the weight decay, which comes before the rule.

#include "include/adam.glsl"
#include "include/update.glsl"
