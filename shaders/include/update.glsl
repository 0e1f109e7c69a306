// The pass over memory around every elementwise rule; cpu/update.py is its twin.
//
// A shader includes variant.glsl, defines `struct Scalars`, the number of STATES, and
//     void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 state0, ...)
// and then includes this file.

#include "formats.glsl"
#include "table.glsl"

struct Row {
    Shared around;
    Scalars scalars;
};

layout(binding = 1, std430) restrict readonly buffer Rows { Row rows[]; };
layout(binding = 2, std430) restrict buffer Weights { uvec4 weights[]; };
layout(binding = 2, std430) restrict buffer Weights16 { uvec2 weights16[]; };
layout(binding = 3, std430) restrict buffer Gradients { uvec4 gradients[]; };
layout(binding = 3, std430) restrict buffer Gradients16 { uvec2 gradients16[]; };
layout(binding = 4, std430) restrict buffer State0 { vec4 state0[]; };
#if STATES > 1
layout(binding = 5, std430) restrict buffer State1 { vec4 state1[]; };
#endif
#if STATES > 2
layout(binding = 6, std430) restrict buffer State2 { vec4 state2[]; };
#endif

vec4 load_weights(uint at) {
    if (WEIGHT_FORMAT == FLOAT32) return uintBitsToFloat(weights[at]);
    return uintBitsToFloat(widen(weights16[at], WEIGHT_FORMAT));
}

void store_weights(uint at, vec4 w) {
    if (WEIGHT_FORMAT == FLOAT32) weights[at] = floatBitsToUint(w);
    else weights16[at] = narrow(floatBitsToUint(w), WEIGHT_FORMAT);
}

vec4 load_gradient(uint at) {
    if (GRADIENT_FORMAT == FLOAT32) return uintBitsToFloat(gradients[at]);
    return uintBitsToFloat(widen(gradients16[at], GRADIENT_FORMAT));
}

void clear_gradient(uint at) {
    if (GRADIENT_FORMAT == FLOAT32) gradients[at] = uvec4(0);
    else gradients16[at] = uvec2(0);
}

void main() {
    Chunk chunk = chunks[gl_WorkGroupID.x];
    Shared around = rows[chunk.row].around;
    Scalars scalars = rows[chunk.row].scalars;

    for (uint i = gl_LocalInvocationID.x; i < quads_in(chunk); i += gl_WorkGroupSize.x) {
        vec4 w = load_weights(chunk.weights + i);
        vec4 g = load_gradient(chunk.gradient + i) * around.gradient_factor;
        vec4 a = vec4(0), b = vec4(0), c = vec4(0);
        if (HAS_STATE0) a = state0[chunk.states[0] + i];
#if STATES > 1
        if (HAS_STATE1) b = state1[chunk.states[1] + i];
#endif
#if STATES > 2
        if (HAS_STATE2) c = state2[chunk.states[2] + i];
#endif

        // Without the test, an infinite weight would turn into NaN.
        if (around.l2 != 0.0) g += around.l2 * w;
        w *= around.shrink;
#if STATES == 1
        rule(scalars, w, g, a);
#elif STATES == 2
        rule(scalars, w, g, a, b);
#else
        rule(scalars, w, g, a, b, c);
#endif

        store_weights(chunk.weights + i, w);
        if (HAS_STATE0) state0[chunk.states[0] + i] = a;
#if STATES > 1
        if (HAS_STATE1) state1[chunk.states[1] + i] = b;
#endif
#if STATES > 2
        if (HAS_STATE2) state2[chunk.states[2] + i] = c;
#endif
        if (CLEAR_GRADIENT) clear_gradient(chunk.gradient + i);
    }
}
