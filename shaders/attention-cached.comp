#version 450
#extension GL_GOOGLE_include_directive : require

// One new token's attention, for generation. A workgroup takes one query head. It applies the rotary
// positions, adds the token's key and value to the cache, and reads only the keys that are visible.

layout(local_size_x_id = 0) in;  // a power of two
layout(constant_id = 1) const uint SIZE = 64;  // of a head
layout(constant_id = 2) const uint PAIRS = 0;  // of its features, that turn
layout(constant_id = 3) const bool ADDS = true;  // or else another layer has added this token
layout(constant_id = 4) const bool CAPS = false;

#include "include/formats.glsl"
#include "include/floats.glsl"

layout(binding = 0, std430) writeonly buffer Result { float result[]; };
// Step i of a sequence is at slot i % capacity. Rows are padded with zeros to whole vec4s.
layout(binding = 1, std430) buffer Keys { vec4 keys[]; };
layout(binding = 2, std430) buffer Values { vec4 values[]; };
layout(binding = 3, std430) readonly buffer Query { float q[]; };
layout(binding = 4, std430) readonly buffer Key { float k[]; };
layout(binding = 5, std430) readonly buffer Value { float v[]; };
layout(binding = 6, std430) readonly buffer Rotary { float rotary[]; };  // (batch, 2, PAIRS)
layout(binding = 7, std430) readonly buffer Spans { uvec2 spans[]; };  // the first step, and this one

layout(push_constant) uniform Constants {
    uint first_group;
    uint first_row, first_key_head, key_heads;  // of this dispatch
    uvec4 offsets, row_strides, head_strides;  // of q, k and v, and in vec4s of the caches
    uint group_size, heads, capacity, window;
    float scale, softcap;
};

const uint Q = 0, K = 1, V = 2, CACHE = 3;
const uint QUADS = (SIZE + 3) / 4, CHUNK = 1024, MOST = 256;
// Where there are more invocations than vec4s in a value, they also divide the keys among them.
const uint PARTS = gl_WorkGroupSize.x > QUADS ? gl_WorkGroupSize.x / QUADS : 1;

shared vec4 query[MOST], sums[MOST];
shared float scores[CHUNK], of_invocation[MOST];

float over_workgroup(float own, bool sum) {
    uint id = gl_LocalInvocationID.x;
    for (uint distance = gl_WorkGroupSize.x / 2; distance > 0; distance /= 2) {
        of_invocation[id] = own;
        barrier();
        own = sum ? own + of_invocation[id ^ distance] : max(own, of_invocation[id ^ distance]);
        barrier();
    }
    return own;
}

float feature(uint operand, uint at) {
    return operand == Q ? q[at] : operand == K ? k[at] : v[at];
}

vec4 new_quad(uint operand, uint row, uint head, uint quad) {
    uint start = offsets[operand] + row * row_strides[operand] + head * head_strides[operand];
    vec4 found = vec4(0);
    for (uint j = 0; j < 4 && 4 * quad + j < SIZE; j++) {
        uint i = 4 * quad + j;
        found[j] = feature(operand, start + i);
        if (operand != V && i < 2 * PAIRS) {
            uint angle = 2 * PAIRS * row + (i < PAIRS ? i : i - PAIRS);
            float other = feature(operand, i < PAIRS ? start + i + PAIRS : start + i - PAIRS);
            found[j] = found[j] * rotary[angle] + (i < PAIRS ? -other : other) * rotary[angle + PAIRS];
        }
    }
    return found;
}

float score_of(float product) {
    return CAPS ? softcap * hyperbolic_tangent(vec4(product * scale / softcap)).x : product * scale;
}

float weight(float score, float largest) {
    return exponential(difference(vec4(score), vec4(largest))).x;
}

void main() {
    uint id = gl_LocalInvocationID.x, size = gl_WorkGroupSize.x, index = first_group + gl_WorkGroupID.x;
    uint own_row = index / group_size / key_heads, own_key_head = index / group_size % key_heads;
    uint row = first_row + own_row, key_head = first_key_head + own_key_head;
    uint head = key_head * group_size + index % group_size;
    uint cached = offsets[CACHE] + own_row * row_strides[CACHE] + own_key_head * head_strides[CACHE];
    uint step = spans[row].y, first = max(spans[row].x, step + 1 - min(step + 1, window));

    // The new token starts the running softmax, so that no head reads what another is writing.
    float product = 0.0;
    for (uint cell = id; cell < QUADS * PARTS; cell += size) sums[cell] = vec4(0);
    for (uint quad = id; quad < QUADS; quad += size) {
        uint at = cached + step % capacity * QUADS + quad;
        vec4 own = new_quad(Q, row, head, quad);
        vec4 key = ADDS ? new_quad(K, row, key_head, quad) : keys[at];
        vec4 value = ADDS ? new_quad(V, row, key_head, quad) : values[at];
        if (ADDS && index % group_size == 0) {
            keys[at] = key;
            values[at] = value;
        }
        query[quad] = own;
        sums[quad] = value;
        product += dot(own, key);
    }
    float largest = score_of(over_workgroup(product, true)), total = id == 0 ? 1.0 : 0.0;

    // A chunk ends where the slots start again from 0.
    while (first < step) {
        uint slot = first % capacity, count = min(min(CHUNK, step - first), capacity - slot);
        uint start = cached + slot * QUADS;
        float own_largest = largest;
        for (uint i = id; i < count; i += size) {
            vec4 products = vec4(0);
            for (uint quad = 0; quad < QUADS; quad++) products = fma(query[quad], keys[start + i * QUADS + quad], products);
            float score = score_of((products.x + products.y) + (products.z + products.w));
            scores[i] = score;
            own_largest = max(own_largest, score);
        }
        own_largest = over_workgroup(own_largest, false);
        float fading = weight(largest, own_largest);
        largest = own_largest;
        total *= fading;
        for (uint i = id; i < count; i += size) total += scores[i] = weight(scores[i], largest);
        barrier();
        for (uint cell = id; cell < QUADS * PARTS; cell += size) {
            vec4 sum = sums[cell] * fading;
            for (uint i = cell / QUADS; i < count; i += PARTS) sum += scores[i] * values[start + i * QUADS + cell % QUADS];
            sums[cell] = sum;
        }
        barrier();
        first += count;
    }

    total = over_workgroup(total, true);
    for (uint i = id; i < SIZE; i += size) {
        float sum = 0.0;
        for (uint part = 0; part < PARTS; part++) sum += sums[part * QUADS + i / 4][i % 4];
        result[(row * heads + head) * SIZE + i] = sum / total;
    }
}
