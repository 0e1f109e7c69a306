// The pass over memory around every elementwise rule; _kernels/update/numpy_loops.py is its twin.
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

// The scalars of the code around the rule, as in _kernels/update/rule.py.
struct CommonScalars {
    float gradient_factor;
    float l2, shrink;
    float root_max_norm, root_max_tensor_norm, max_value;
    float average_rate, start_average;
    float step;
};

struct Hyperparameters {
    CommonScalars around;
    Scalars scalars;
};

layout(binding = 1, std430) restrict readonly buffer Rows { Hyperparameters rows[]; };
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
CommonScalars around;
Scalars scalars;
float root;
uvec4 keys;

// See _kernels/random.py. Stream 0 is for the weights, and the next ones for the states.
uvec4 streams_of(uint block) {
    return scrambled(chunk.noise + block + keys);
}

uvec4 noise(uint stream, uint i) {
    return stream + 4 * NOISE_STEP * (i % BLOCK_VEC4S) + NOISE_STEP * uvec4(0, 1, 2, 3);
}

// Does all for vec4 i but store its 8-bit states. Returns the new states.
mat3x4 update_vec4(uint i, ivec3 old_scales, uvec4 streams) {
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
            store_floats(k, chunk.states[k] + i, states[k], noise(streams[1 + k], i));
        }
    }
    store_weights(chunk.weights + i, mix(old_w, w, trained), noise(streams[0], i));
    if (HAS_AVERAGE) {
        average = around.start_average != 0.0 ? old_w : average;
        average += around.average_rate * (w - average);
        averages[chunk.average + i] = mix(old_w, average, trained);
    }
    if (CLEAR_GRADIENT) clear_gradient(chunk.gradient + i);
    return states;
}

// The codes of a block depend on its largest value, so a team of invocations takes it together:
// 64 on a GPU, and on a software driver the whole workgroup of 8.
const uint LARGEST_WORKGROUP = 256;
shared ivec2 waiting_levels[3][LARGEST_WORKGROUP];  // Four of 16 bits, until the scale is known.
shared ivec4 own_tops[LARGEST_WORKGROUP], tops_of_eight[LARGEST_WORKGROUP / 8];

uint team_size() {
    return min(gl_WorkGroupSize.x, BLOCK_VEC4S);
}

ivec4 top_of_team(ivec4 top, uint team) {
    uint id = gl_LocalInvocationID.x, eight = team_size() > 8 ? id / 8 : 0;
    own_tops[id] = top;
    barrier();
    [[unroll]] for (uint j = 0; j < 8; j++) top = max(top, own_tops[8 * eight + j]);
    if (team_size() > 8 && id % 8 == 0) tops_of_eight[eight] = top;
    barrier();
    if (team_size() > 8) {
        [[unroll]] for (uint j = 0; j < 8; j++) top = max(top, tops_of_eight[8 * team + j]);
    }
    return top;
}

void update_block(uint block, uint team) {
    uint member = gl_LocalInvocationID.x % team_size(), start = block * BLOCK_VEC4S;
    uint end = min(start + BLOCK_VEC4S, vec4s_in(chunk)), first_level = team * BLOCK_VEC4S;
    uvec4 streams = streams_of(block);
    ivec3 old_scales = ivec3(0);
    [[unroll]] for (uint k = 0; k < STATES; k++) {
        if (has_codes(k) && start < end) old_scales[k] = LOAD(scales, k, chunk.scales[k] + block);
    }

    ivec4 top = ivec4(0);
    for (uint i = start + member; i < end; i += team_size()) {
        mat3x4 states = update_vec4(i, old_scales, streams);
        bvec4 inside = lessThan(4 * i + uvec4(0, 1, 2, 3), uvec4(chunk.elements));
        [[unroll]] for (uint k = 0; k < STATES; k++) {
            if (!has_codes(k)) continue;
            ivec4 level = levels_of(k, mix(vec4(0), states[k], inside), noise(streams[1 + k], i));
            waiting_levels[k][first_level + i - start] = level.xy & 0xffff | level.zw << 16;
            ivec4 size = (format_of(k) == INT8 ? abs(level) : level) & ~NOT_FINITE;
            top[k] = max(top[k], max(max(size.x, size.y), max(size.z, size.w)));
        }
    }
    top = top_of_team(top, team);

    // With a loop inside it, NVK would not unroll the loop over k, and `chunk` would go to memory.
    ivec3 new_scales = ivec3(0);
    [[unroll]] for (uint k = 0; k < STATES; k++) {
        if (!has_codes(k)) continue;
        new_scales[k] = scale_for(k, top[k]);
        if (member == 0 && start < end) {
            STORE(scales, k, chunk.scales[k] + block, new_scales[k]);
        }
    }
    for (uint i = start + member; i < end; i += team_size()) {
        [[unroll]] for (uint k = 0; k < STATES; k++) {
            if (!has_codes(k)) continue;
            ivec2 pairs = waiting_levels[k][first_level + i - start];
            store_codes(k, chunk.states[k] + i, ivec4(pairs << 16, pairs) >> 16, new_scales[k]);
        }
    }
}

void main() {
    chunk = own_chunk();
    uint id = gl_LocalInvocationID.x, end = vec4s_in(chunk), size = gl_WorkGroupSize.x;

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
    keys = scrambled(4 * uint(around.step) + uvec4(0, 1, 2, 3));
    root = 1.0;
    if (CLIP_NORM) root = root_of_clip(around.root_max_norm, 0);
    if (CLIP_TENSOR_NORM) root = min(root, root_of_clip(around.root_max_tensor_norm, chunk.slot));

    if (has_codes(0) || has_codes(1) || has_codes(2)) {
        uint teams = size / team_size(), team = teams > 1 ? id / team_size() : 0;
        for (uint first = 0; first * BLOCK_VEC4S < end; first += teams) {
            update_block(first + team, team);
        }
    } else {
        for (uint i = id; i < end; i += size) {
            update_vec4(i, ivec3(0), streams_of(i / BLOCK_VEC4S));
        }
    }
}
