// The pass over memory around every elementwise rule; cpu/update.py is its twin.
//
// A shader includes variant.glsl, defines `struct Scalars`, the number of STATES, and
//     void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 state0, ...)
// and then includes this file.

#define GRADIENT_ACCESS
#include "table.glsl"
#include "gradients.glsl"
#include "norm.glsl"

// The scalars of the code around the rule, as in _backend.py.
struct Shared {
    float gradient_factor;
    float l2, shrink;
    float root_max_norm, root_max_tensor_norm, max_value;
    float average_rate, start_average;
};

struct Row {
    Shared around;
    Scalars scalars;
};

layout(binding = 1, std430) restrict readonly buffer Rows { Row rows[]; };
layout(binding = 2, std430) restrict readonly buffer Norms { Norm norms[]; };
layout(binding = 5, std430) restrict buffer Weights { uvec4 weights[]; };
layout(binding = 5, std430) restrict buffer Weights16 { uvec2 weights16[]; };
layout(binding = 6, std430) restrict buffer Averages { vec4 averages[]; };
layout(binding = 7, std430) restrict buffer State0 { vec4 state0[]; };
#if STATES > 1
layout(binding = 8, std430) restrict buffer State1 { vec4 state1[]; };
#endif
#if STATES > 2
layout(binding = 9, std430) restrict buffer State2 { vec4 state2[]; };
#endif

vec4 load_weights(uint at) {
    if (WEIGHT_FORMAT == FLOAT32) return uintBitsToFloat(weights[at]);
    return uintBitsToFloat(widen(weights16[at], WEIGHT_FORMAT));
}

void store_weights(uint at, vec4 w) {
    if (WEIGHT_FORMAT == FLOAT32) weights[at] = floatBitsToUint(w);
    else weights16[at] = narrow(floatBitsToUint(w), WEIGHT_FORMAT);
}

void clear_gradient(uint at) {
    if (GRADIENT_FORMAT == FLOAT32) gradients[at] = uvec4(0);
    else gradients16[at] = uvec2(0);
}

// The square root of the factor that clips to a norm. The factor itself could underflow.
float root_of_clip(float root_limit, uint slot) {
    return norms[slot].root > root_limit ? root_limit / norms[slot].root : 1.0;
}

vec4 clipped(vec4 g, float root, float max_value) {
    if (CLIP_NORM || CLIP_TENSOR_NORM) {
        precise vec4 scaled = g * root * root;
        g = scaled;
    }
    // Unlike clamp(), this keeps a NaN.
    if (CLIP_VALUE) g = mix(g, sign(g) * max_value, greaterThan(abs(g), vec4(max_value)));
    return g;
}

// Loads the states, applies the rule, and stores them where they are trained.
void apply_rule(Chunk chunk, uint i, Scalars scalars, bvec4 trained, inout vec4 w, vec4 g) {
    vec4 old_a = HAS_STATE0 ? state0[chunk.states[0] + i] : vec4(0), a = old_a;
#if STATES > 1
    vec4 old_b = HAS_STATE1 ? state1[chunk.states[1] + i] : vec4(0), b = old_b;
#endif
#if STATES > 2
    vec4 old_c = HAS_STATE2 ? state2[chunk.states[2] + i] : vec4(0), c = old_c;
    rule(scalars, w, g, a, b, c);
    if (HAS_STATE2) state2[chunk.states[2] + i] = mix(old_c, c, trained);
#elif STATES > 1
    rule(scalars, w, g, a, b);
#else
    rule(scalars, w, g, a);
#endif
#if STATES > 1
    if (HAS_STATE1) state1[chunk.states[1] + i] = mix(old_b, b, trained);
#endif
    if (HAS_STATE0) state0[chunk.states[0] + i] = mix(old_a, a, trained);
}

void main() {
    Chunk chunk = chunks[gl_WorkGroupID.x];
    uint first = gl_LocalInvocationID.x, end = quads_in(chunk), stride = gl_WorkGroupSize.x;

    if (SKIP_NONFINITE) {
        if (norms[0].largest >= INFINITE) {
            // Left in place, the bad values would spoil every later sum of gradients.
            if (CLEAR_GRADIENT) {
                for (uint i = first; i < end; i += stride) clear_gradient(chunk.gradient + i);
            }
            return;
        }
    }

    Shared s = rows[chunk.row].around;
    Scalars scalars = rows[chunk.row].scalars;
    float root = 1.0;
    if (CLIP_NORM) root = root_of_clip(s.root_max_norm, 0);
    if (CLIP_TENSOR_NORM) root = min(root, root_of_clip(s.root_max_tensor_norm, chunk.slot));

    for (uint i = first; i < end; i += stride) {
        vec4 old_w = load_weights(chunk.weights + i);
        vec4 g = uintBitsToFloat(load_gradient_bits(chunk.gradient + i)) * s.gradient_factor;
        vec4 average = HAS_AVERAGE ? averages[chunk.average + i] : vec4(0);
        bvec4 trained = load_trained(chunk.mask + i);

        g = clipped(g, root, s.max_value);
        // Without the test, an infinite weight would turn into NaN.
        g = s.l2 != 0.0 ? g + s.l2 * old_w : g;
        vec4 w = old_w * s.shrink;
        apply_rule(chunk, i, scalars, trained, w, g);

        store_weights(chunk.weights + i, mix(old_w, w, trained));
        if (HAS_AVERAGE) {
            average = s.start_average != 0.0 ? old_w : average;
            average += s.average_rate * (w - average);
            averages[chunk.average + i] = mix(old_w, average, trained);
        }
        if (CLEAR_GRADIENT) clear_gradient(chunk.gradient + i);
    }
}
