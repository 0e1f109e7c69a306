// The pass over memory around every elementwise rule; _kernels/update/numpy_loops.py is its twin.
//
// A shader includes variant.glsl, defines `struct Scalars`, the number of STATES, and
//     void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 state0, ...)
// and then includes this file.
//
// If it defines WHOLE_TENSOR, its rule replaces w by a direction u, and the weights move along that by
//     float step_size(Scalars s, float w_size, float u_size)
// The sizes are root mean squares over the tensor. So the shader runs twice, first only to measure.

#extension GL_EXT_control_flow_attributes : require

#define GRADIENT_ACCESS
#include "clipping.glsl"
#include "random.glsl"
#include "states.glsl"

layout(binding = 5, std430) restrict buffer Weights { Quad weights[]; };
layout(binding = 5, std430) restrict buffer Weights16 { Pair weights16[]; };
layout(binding = 6, std430) restrict buffer Averages { Quad averages[]; };

vec4 load_weights(uint at) {
    if (WEIGHT_FORMAT == FLOAT32) return uintBitsToFloat(from_quad(weights[at]));
    return uintBitsToFloat(widen(from_pair(weights16[at]), WEIGHT_FORMAT));
}

void store_weights(uint at, vec4 w, uvec4 noise) {
    if (WEIGHT_FORMAT == FLOAT32) weights[at] = to_quad(floatBitsToUint(w));
    else weights16[at] = to_pair(narrow(floatBitsToUint(w), WEIGHT_FORMAT, STOCHASTIC, noise));
}

void clear_gradient(uint at) {
    if (GRADIENT_FORMAT == FLOAT32) gradients[at] = Quad(0);
    else gradients16[at] = Pair(0);
}

#ifdef WHOLE_TENSOR
#include "whole-tensor.glsl"
#endif

uvec4 keys;

// See _kernels/random.py. Stream 0 is for the weights, and the next ones for the states.
uvec4 streams_of(uint block) {
    return scrambled(chunk.noise + block + keys);
}

uvec4 noise(uint stream, uint i) {
    return stream + 4 * NOISE_STEP * (i % BLOCK_VEC4S) + NOISE_STEP * uvec4(0, 1, 2, 3);
}

// Returns the weights that the rule makes of these.
vec4 apply_rule(vec4 w, vec4 g, inout mat3x4 states) {
#if STATES == 0
    rule(scalars, w, g);
#elif STATES == 1
    rule(scalars, w, g, states[0]);
#elif STATES == 2
    rule(scalars, w, g, states[0], states[1]);
#else
    rule(scalars, w, g, states[0], states[1], states[2]);
#endif
    return w;
}

bool is_factor(uint k) {
    return FACTORED && k < 2;
}

mat3x4 load_states(uint i, ivec3 scales) {
    mat3x4 states = mat3x4(0);
    [[unroll]] for (uint k = 0; k < STATES; k++) {
        if (!is_factor(k)) states[k] = load_state(k, chunk.states[k] + i, scales[k]);
    }
#ifdef WHOLE_TENSOR
    if (FACTORED) load_factors(i, states[0], states[1]);
#endif
    return states;
}

ivec3 load_scales(uint block) {
    ivec3 scales = ivec3(0);
    [[unroll]] for (uint k = 0; k < STATES; k++) {
        if (has_codes(k)) scales[k] = LOAD(scales, k, chunk.scales[k] + block);
    }
    return scales;
}

bvec4 is_inside(uint i) {
    return lessThan(4 * i + uvec4(0, 1, 2, 3), uvec4(chunk.elements));
}

// Does all for vec4 i but store its 8-bit states. Returns the new states.
mat3x4 update_vec4(uint i, ivec3 old_scales, uvec4 streams) {
    vec4 old_w = load_weights(chunk.weights + i), g = load_gradient(chunk.gradient + i);
    vec4 average = HAS_AVERAGE ? uintBitsToFloat(from_quad(averages[chunk.average + i])) : vec4(0);
    bvec4 trained = load_trained(chunk.mask + i);
    mat3x4 old = load_states(i, old_scales), states = old;

#ifdef WHOLE_TENSOR
    vec4 w = old_w * around.shrink - own_step_size * apply_rule(old_w, g, states);
#else
    // Without the test, an infinite weight would turn into NaN.
    g = around.l2 != 0.0 ? g + around.l2 * old_w : g;
    vec4 w = apply_rule(old_w * around.shrink, g, states);
#endif

    [[unroll]] for (uint k = 0; k < STATES; k++) {
        states[k] = mix(old[k], states[k], trained);
        if (has_state(k) && !has_codes(k) && !is_factor(k)) {
            store_floats(k, chunk.states[k] + i, states[k], noise(streams[1 + k], i));
        }
    }
    store_weights(chunk.weights + i, mix(old_w, w, trained), noise(streams[0], i));
    if (HAS_AVERAGE) {
        average = around.start_average != 0.0 ? old_w : average;
        average += around.average_rate * (w - average);
        averages[chunk.average + i] = to_quad(floatBitsToUint(mix(old_w, average, trained)));
    }
    if (CLEAR_GRADIENT) clear_gradient(chunk.gradient + i);
    return states;
}

// The codes of a block depend on its largest value, so a team of invocations takes it together:
// 64 of them, or a whole workgroup that is smaller.
shared ivec4 own_tops[LARGEST_WORKGROUP], tops_of_eight[LARGEST_WORKGROUP / 8];

const uint TURNS = (BLOCK_VEC4S + gl_WorkGroupSize.x - 1) / gl_WorkGroupSize.x;  // of each member
// Metal cannot size an array by a specialization constant. The smallest workgroup has 8 invocations.
const uint MOST_TURNS = BLOCK_VEC4S / 8;

// Unrolling keeps the levels in registers, but takes a software driver a while to compile.
#ifdef WIDE
#define UNROLLED_IF_WIDE [[unroll]]
#else
#define UNROLLED_IF_WIDE
#endif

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
        [[unroll]] for (uint j = 0; j < team_size() / 8; j++) top = max(top, tops_of_eight[8 * team + j]);
    }
    return top;
}

void update_block(uint block, uint team) {
    uint member = gl_LocalInvocationID.x % team_size(), start = block * BLOCK_VEC4S;
    uint end = min(start + BLOCK_VEC4S, vec4s_in(chunk));
    uvec4 streams = streams_of(block);
    ivec3 old_scales = start < end ? load_scales(block) : ivec3(0);

    ivec4 top = ivec4(0), waiting_levels[MOST_TURNS * STATES + 1];  // They wait for the scale.
    UNROLLED_IF_WIDE for (uint turn = 0; turn < TURNS; turn++) {
        uint i = start + member + turn * team_size();
        if (i >= end) continue;
        mat3x4 states = update_vec4(i, old_scales, streams);
        bvec4 inside = is_inside(i);
        [[unroll]] for (uint k = 0; k < STATES; k++) {
            if (!has_codes(k)) continue;
            ivec4 level = levels_of(k, mix(vec4(0), states[k], inside), noise(streams[1 + k], i));
            waiting_levels[turn * STATES + k] = level;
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
    UNROLLED_IF_WIDE for (uint turn = 0; turn < TURNS; turn++) {
        uint i = start + member + turn * team_size();
        [[unroll]] for (uint k = 0; k < STATES; k++) {
            if (!has_codes(k) || i >= end) continue;
            store_codes(k, chunk.states[k] + i, waiting_levels[turn * STATES + k], new_scales[k]);
        }
    }
}

void main() {
    chunk = own_chunk();
    uint id = gl_LocalInvocationID.x, end = vec4s_in(chunk), size = gl_WorkGroupSize.x;

    if (is_skipped()) {
        // Left in place, the bad values would spoil every later sum of gradients.
        if (CLEAR_GRADIENT) {
            for (uint i = id; i < end; i += size) clear_gradient(chunk.gradient + i);
        }
        return;
    }
    load_hyperparameters();
    keys = scrambled(4 * uint(around.step) + uvec4(0, 1, 2, 3));

#ifdef WHOLE_TENSOR
    if (STAGE == MEASURING) {
        for (uint i = id; i < end; i += size) {
            mat3x4 states = load_states(i, load_scales(i / BLOCK_VEC4S));
            vec4 w = load_weights(chunk.weights + i);
            vec4 u = apply_rule(w, load_gradient(chunk.gradient + i), states);
            measure(w, u, mix(bvec4(false), is_inside(i), load_trained(chunk.mask + i)));
        }
        store_measures();
        return;
    }
    find_step_size();
#endif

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
