// The pass over memory around every elementwise rule; cpu/update.py is its twin.
//
// A shader includes variant.glsl, defines `struct Scalars`, the number of STATES, and
//     void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 state0, ...)
// and then includes this file.

#extension GL_EXT_control_flow_attributes : require

#define GRADIENT_ACCESS
#include "table.glsl"
#include "gradients.glsl"
#include "norm.glsl"
#include "random.glsl"
#include "states.glsl"

// The scalars of the code around the rule, as in _backend.py.
struct Shared {
    float gradient_factor;
    float l2, shrink;
    float root_max_norm, root_max_tensor_norm, max_value;
    float average_rate, start_average;
    float step;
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

vec4 load_weights(uint at) {
    if (WEIGHT_FORMAT == FLOAT32) return uintBitsToFloat(weights[at]);
    return uintBitsToFloat(widen(weights16[at], WEIGHT_FORMAT));
}

void store_weights(uint at, vec4 w, uvec4 noise) {
    if (WEIGHT_FORMAT == FLOAT32) weights[at] = floatBitsToUint(w);
    else weights16[at] = narrow(floatBitsToUint(w), WEIGHT_FORMAT, STOCHASTIC, noise);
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

// What stays the same throughout a workgroup.
Chunk chunk;
Shared around;
Scalars scalars;
float root;

// Stream 0 is for the weights, and the next ones for the states.
uvec4 noise(uint stream, uint i) {
    uvec4 key = scrambled(uvec4(4 * uint(around.step) + stream));
    return scrambled(4 * (chunk.noise + i) + uvec4(0, 1, 2, 3) + key);
}

// Does all for quad i but store its 8-bit states. Returns the new states.
mat3x4 update_quad(uint i, ivec3 old_scales) {
    vec4 old_w = load_weights(chunk.weights + i);
    vec4 g = uintBitsToFloat(load_gradient_bits(chunk.gradient + i)) * around.gradient_factor;
    vec4 average = HAS_AVERAGE ? averages[chunk.average + i] : vec4(0);
    bvec4 trained = load_trained(chunk.mask + i);
    mat3x4 old = mat3x4(0);
    [[unroll]] for (uint k = 0; k < STATES; k++) {
        old[k] = load_state(k, chunk.states[k] + i, old_scales[k]);
    }

    g = clipped(g, root, around.max_value);
    // Without the test, an infinite weight would turn into NaN.
    g = around.l2 != 0.0 ? g + around.l2 * old_w : g;
    vec4 w = old_w * around.shrink;
    mat3x4 states = old;
#if STATES == 0
    rule(scalars, w, g);
#elif STATES == 1
    rule(scalars, w, g, states[0]);
#elif STATES == 2
    rule(scalars, w, g, states[0], states[1]);
#else
    rule(scalars, w, g, states[0], states[1], states[2]);
#endif

    [[unroll]] for (uint k = 0; k < STATES; k++) {
        states[k] = mix(old[k], states[k], trained);
        if (has_state(k) && !has_codes(k)) {
            store_floats(k, chunk.states[k] + i, states[k], noise(1 + k, i));
        }
    }
    store_weights(chunk.weights + i, mix(old_w, w, trained), noise(0, i));
    if (HAS_AVERAGE) {
        average = around.start_average != 0.0 ? old_w : average;
        average += around.average_rate * (w - average);
        averages[chunk.average + i] = mix(old_w, average, trained);
    }
    if (CLEAR_GRADIENT) clear_gradient(chunk.gradient + i);
    return states;
}

// The codes of a block depend on its largest value, so a team of invocations takes it together.
const uint TEAM = 16, EACH = BLOCK_QUADS / TEAM;
const uint LARGEST_WORKGROUP = 256;
shared ivec4 tops[2 * LARGEST_WORKGROUP];  // Turns alternate halves, which saves a barrier.

void update_block(uint block, uint member, uint first_top) {
    uint first = block * BLOCK_QUADS + member, end = quads_in(chunk);
    ivec3 old_scales = ivec3(0);
    [[unroll]] for (uint k = 0; k < STATES; k++) {
        if (has_codes(k) && first < end) old_scales[k] = LOAD(scales, k, chunk.scales[k] + block);
    }

    ivec4 levels[EACH][3], top = ivec4(0);
    [[unroll]] for (uint q = 0; q < EACH; q++) {
        uint i = first + q * TEAM;
        mat3x4 states = mat3x4(0);
        if (i < end) states = update_quad(i, old_scales);
        bvec4 inside = lessThan(4 * i + uvec4(0, 1, 2, 3), uvec4(chunk.elements));
        [[unroll]] for (uint k = 0; k < STATES; k++) {
            if (!has_codes(k)) continue;
            levels[q][k] = levels_of(k, mix(vec4(0), states[k], inside), noise(1 + k, i));
            ivec4 size = abs(levels[q][k]);
            top[k] = max(top[k], max(max(size.x, size.y), max(size.z, size.w)));
        }
    }

    tops[first_top + member] = top;
    barrier();
    [[unroll]] for (uint other = 0; other < TEAM; other++) top = max(top, tops[first_top + other]);

    [[unroll]] for (uint k = 0; k < STATES; k++) {
        if (!has_codes(k)) continue;
        int scale = scale_for(k, top[k]);
        [[unroll]] for (uint q = 0; q < EACH; q++) {
            uint i = first + q * TEAM;
            if (i < end) store_codes(k, chunk.states[k] + i, levels[q][k], scale);
        }
        if (member == 0 && first < end) {
            STORE(scales, k, chunk.scales[k] + block, scale);
        }
    }
}

void main() {
    chunk = chunks[gl_WorkGroupID.x];
    uint id = gl_LocalInvocationID.x, end = quads_in(chunk), size = gl_WorkGroupSize.x;

    if (SKIP_NONFINITE) {
        if (norms[0].largest >= INFINITE) {
            // Left in place, the bad values would spoil every later sum of gradients.
            if (CLEAR_GRADIENT) {
                for (uint i = id; i < end; i += size) clear_gradient(chunk.gradient + i);
            }
            return;
        }
    }

    around = rows[chunk.row].around;
    scalars = rows[chunk.row].scalars;
    root = 1.0;
    if (CLIP_NORM) root = root_of_clip(around.root_max_norm, 0);
    if (CLIP_TENSOR_NORM) root = min(root, root_of_clip(around.root_max_tensor_norm, chunk.slot));

    if (has_codes(0) || has_codes(1) || has_codes(2)) {
        uint teams = size / TEAM, team = teams > 1 ? id / TEAM : 0;
        for (uint turn = 0; turn * teams * BLOCK_QUADS < end; turn++) {
            update_block(turn * teams + team, id % TEAM, turn % 2 * size + team * TEAM);
        }
    } else {
        for (uint i = id; i < end; i += size) update_quad(i, ivec3(0));
    }
}
